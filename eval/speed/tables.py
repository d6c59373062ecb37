"""The data files as Markdown."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from . import summary
from .backends import BACKENDS, is_ours
from .compare import (
    engine_figures,
    engine_peers,
    engine_speedup,
    floor_microseconds,
    gaps,
    good_rows,
    ours_in,
    points,
    routings,
)
from .plan import Row
from .results import Data, place
from .shapes import ENGINE_SUITES

TITLES = {"moe": "MoE layer", "dense": "Dense linear", "norm": "Fused norm", "engine": "Whole engine"}
TITLES |= {"mxfp4": "MXFP4 MoE layer", "nvfp4": "NVFP4 MoE layer", "gpt-oss": "Whole engine, MXFP4"}
TITLES |= {"untuned": "MoE layer without tuned tiles"}
TITLES |= {"qwen3.5": "Whole engine, Qwen3.5", "glm": "Whole engine, GLM-4.5"}
TITLES |= {"ampere-moe": "Ampere back end's MoE layer", "ampere-dense": "Ampere back end's dense linear"}


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def _bullets(lines: Iterable[str]) -> str:
    return "\n".join(f"- {line}" for line in lines) or "None."


def _setting(data: Data) -> str:
    card = data["card"]
    versions = ", ".join(f"{name} {version}" for name, version in data["versions"].items())
    text = f"`{data['command']}` on {place(data)}, {data['date']}; {versions}."
    if "tops" in card:
        text += f" Measured ceilings: {card['gb_per_s']:.0f} GB/s and {card['tops']:.0f} TOPS."
    if "capability" in data:
        text += " The times, ceilings and floors are this card's, and not those of a card of that generation."
    return text


def _rates(row: Row) -> list[str]:
    if (moved := row.get("bytes")) is None:
        moved = (
            row["weights"] * replace(BACKENDS[row["backend"]], form=row.get("form", "int4")).stored_bits / 8
        )
    tops = [f"{row['operations'] / row['microseconds'] / 1e6:.0f}"] if "operations" in row else []
    return [f"{moved / row['microseconds'] / 1e3:.0f}", *tops]


def _times(data: Data, routing: str | None) -> Iterator[str]:
    """Every back end's time, and the rates and the speed-up of the first of ours."""
    lead = (ours_in(data) or data["backends"])[0]
    speedups = {(p.ours["shape"], p.ours["tokens"]): f"{p.speedup:.2f}x" for p in points(data, lead, routing)}
    units = ["GB/s"] if data["suite"] == "norm" else ["GB/s", "TOPS"]
    lines = []
    for shape in data["shapes"]:
        for tokens in data["tokens"]:
            rows = {
                row["backend"]: row for row in good_rows(data, shape=shape, tokens=tokens, routing=routing)
            }
            if not rows:
                continue
            floor = floor_microseconds(rows.get(lead) or next(iter(rows.values())), data["card"])
            cells = [
                f"{rows[name]['microseconds']:.1f}" if name in rows else "-" for name in data["backends"]
            ]
            rates = _rates(rows[lead]) if lead in rows else ["-"] * len(units)
            speedup = speedups.get((shape, tokens), "-")
            lines.append([shape, tokens, "-" if floor is None else f"{floor:.1f}", speedup, *rates, *cells])
    yield f"### Microseconds{f', {routing} routing' if routing else ''}"
    yield f"The rates and the speed-up over the fastest peer are those of {lead}."
    yield _table(["Shape", "Tokens", "Floor", "Speed-up", *units, *data["backends"]], lines)


def _lost_points(data: Data) -> Iterator[str]:
    for ours in ours_in(data):
        for routing in routings(data):
            among = ("fp8" if "fp8" in ours else "int8") if data["suite"] == "norm" else ""
            if lost := [str(p) for p in points(data, ours, routing, among) if p.speedup < 1]:
                yield f"{summary.label(ours, routing)}: {'; '.join(lost)}"


def _lost_figures(data: Data) -> Iterator[str]:
    for row in good_rows(data):
        peers = engine_peers(data, row["shape"])
        for figure, title in engine_figures([row]).items() if peers and is_ours(row["backend"]) else ():
            speedup, best = engine_speedup(row, peers, figure)
            if speedup < 1:
                yield f"{row['backend']}, {row['shape']}: {title}: {speedup:.2f}x ({best['backend']})"


def _engine_table(data: Data) -> str:
    titles = engine_figures(good_rows(data))

    def cells(row: Row) -> list[str]:
        ranges = {key: f"{min(values):.5g} to {max(values):.5g}" for key, values in row["samples"].items()}
        figures = [f"{row[key]:.5g} ({ranges[key]})" for key in titles]
        return [row["shape"], row["backend"], *figures, f"{row['weight_bytes'] / 2**30:.2f}"]

    return _table(["Model", "Back end", *titles.values(), "Weights, GiB"], map(cells, good_rows(data)))


def _gpu_table(data: Data) -> Iterator[str]:
    if rows := [row for row in good_rows(data) if "gpu" in row]:
        titles = engine_figures(rows)
        lines = (
            [row["shape"], row["backend"], *(f"{row['gpu'][key]:.5g}" for key in titles)] for row in rows
        )
        yield from ("### In GPU time", _table(["Model", "Back end", *titles.values()], lines))


def _checks(data: Data) -> str:
    lines = []
    for name in data["backends"]:
        if rows := good_rows(data, backend=name):
            kernels = " / ".join(dict.fromkeys(row.get("kernel", "-") for row in rows))
            lines.append([name, kernels, f"{max(row['error'] for row in rows):.3f}"])
    return _table(["Back end", "What ran", "Largest error"], lines)


def _section(data: Data) -> Iterator[str]:
    yield from (f"## {TITLES[data['suite']]}", _setting(data), _bullets(summary.lines(data)))
    if data["suite"] in ENGINE_SUITES:
        yield from (_engine_table(data), *_gpu_table(data), "### Points lost", _bullets(_lost_figures(data)))
    else:
        for routing in routings(data):
            yield from _times(data, routing)
        yield from ("### Points lost", _bullets(_lost_points(data)))
    yield from ("### Checks", _checks(data))
    if missing := gaps(data):
        yield from ("### Missing", _bullets(missing))


def markdown(files: dict[str, Data]) -> str:
    parts = ["# Speed tables", "Written by `python -m eval.speed.plot` from the data files."]
    return "\n\n".join([*parts, *(part for data in files.values() for part in _section(data))]) + "\n"
