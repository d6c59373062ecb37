"""The headline figures of a run, a line each."""

from collections.abc import Iterator

from .backends import BACKENDS, is_ours
from .compare import (
    engine_figures,
    engine_peers,
    engine_speedup,
    gaps,
    good_rows,
    gpu_figures,
    mean_speedup,
    ours_in,
    points,
    routings,
)
from .plan import Row
from .results import Data, place
from .shapes import ENGINE_SUITES

_MOST_GAPS = 12


def label(backend: str, routing: str | None) -> str:
    return f"{backend}, {routing}" if routing else backend


def layer_lines(data: Data) -> Iterator[str]:
    wanted = len(data["shapes"]) * len(data["tokens"])
    for ours in ours_in(data):
        contests = [("", "fastest peer")]
        if "fp8" in ours:
            contests.append(("fp8", "fastest FP8 peer"))
        for routing in routings(data):
            for among, peer in contests:
                if found := points(data, ours, routing, among):
                    lost = sum(point.speedup < 1 for point in found)
                    worst = min(found, key=lambda point: point.speedup)
                    yield (
                        f"{label(ours, routing)}: {mean_speedup(found):.2f}x the {peer} over {len(found)} of "
                        f"{wanted} points; {lost} lost, worst {worst}"
                    )
    found = points(data, "ours-int8", routings(data)[0])
    for tokens in sorted({data["tokens"][0], data["tokens"][-1]}):
        if ends := [f"{p.ours['shape']} {p.speedup:.2f}x" for p in found if p.ours["tokens"] == tokens]:
            yield f"ours-int8, tokens = {tokens}: {', '.join(ends)}"


def norm_lines(data: Data) -> Iterator[str]:
    tokens, card = data["tokens"][-1], data["card"]
    ceilings = {"measured": card.get("gb_per_s"), "datasheet": card.get("datasheet_gb_per_s")}
    for name in data["backends"]:
        rows = good_rows(data, backend=name, tokens=tokens)
        rates = [row["bytes"] / row["microseconds"] / 1e3 for row in rows]
        shares = [
            f"{' / '.join(f'{rate / ceiling:.0%}' for rate in rates)} of {kind} bandwidth"
            for kind, ceiling in ceilings.items()
            if ceiling
        ]
        if rows:
            shapes = " / ".join(row["shape"] for row in rows)
            yield f"{name}, tokens = {tokens}, {shapes}: {', '.join(shares)}"


def _against(ours: Row, others: list[Row]) -> str:
    figures = []
    for figure, title in engine_figures([ours]).items():
        speedup, best = engine_speedup(ours, others, figure)
        figures.append(f"{title.partition(',')[0].lower()} {speedup:.3f}x ({best['backend']})")
    return ", ".join(figures)


def _contest(title: str, ours: Row, peers: list[Row]) -> Iterator[str]:
    memory = ours["weight_bytes"] / min(peer["weight_bytes"] for peer in peers) - 1
    yield f"{ours['backend']} over the best {title}: {_against(ours, peers)}; weight memory {memory:+.1%}"
    if all("gpu" in row for row in (ours, *peers)):
        alone = _against(gpu_figures(ours), [gpu_figures(peer) for peer in peers])
        yield f"{ours['backend']} over the best {title}, in GPU time: {alone}"


def engine_lines(data: Data) -> Iterator[str]:
    for shape in data["shapes"]:
        rows = {row["backend"]: row for row in good_rows(data, shape=shape)}
        for name, row in rows.items():
            figures = "; ".join(f"{title}: {row[key]:.5g}" for key, title in engine_figures([row]).items())
            yield f"{name}, {shape}: {figures}; weights: {row['weight_bytes'] / 2**30:.2f} GiB"
            if "gpu_busy" in row:
                yield f"{name}, GPU busy: {row['gpu_busy']}"
        for name in filter(is_ours, rows):
            if peers := engine_peers(data, shape):
                yield from _contest("peer", rows[name], peers)
            if BACKENDS[name].eight_bits and (peers := engine_peers(data, shape, fp8_attention=True)):
                yield from _contest("peer with FP8 attention", rows[name], peers)
        if {"ours-int8", "ours-int8-unhoisted"} <= set(rows):
            pair = rows["ours-int8"], rows["ours-int8-unhoisted"]
            yield f"the hoist: {_against(pair[0], [pair[1]])}"
            if all(isinstance(row.get("gpu_busy"), dict) for row in pair):
                yield f"the hoist, in GPU time: {_against(gpu_figures(pair[0]), [gpu_figures(pair[1])])}"
        for row in list(rows.values())[:1]:
            yield f"spread of tokens: {row['spread']}"
            yield from row.get("fallbacks", ())


def lines(data: Data) -> Iterator[str]:
    yield from (dict.fromkeys(ENGINE_SUITES, engine_lines) | {"norm": norm_lines}).get(
        data["suite"], layer_lines
    )(data)


def summary(files: dict[str, Data]) -> str:
    text = []
    for suite, data in files.items():
        text += [f"{suite} on {place(data)}", *(f"  {line}" for line in lines(data))]
        missing = gaps(data)
        text += [f"  MISSING {gap[:200]}" for gap in missing[:_MOST_GAPS]]
        if len(missing) > _MOST_GAPS:
            text.append(f"  MISSING {len(missing) - _MOST_GAPS} more: see {suite}.json")
    return "\n".join(text)
