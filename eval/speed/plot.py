"""Draw the plots and write tables.md from the benchmark's data files."""

import argparse
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from . import results, tables
from .backends import is_ours
from .compare import engine_figures, floor_microseconds, good_rows, mean_speedup, points, routings
from .results import Data, place
from .shapes import ENGINE_SUITES
from .summary import summary

_COLUMNS = 4
_OURS = ("#c1121f", "#f77f00", "#e0a800", "#d46a9f")
_PEERS = ("#1d4e89", "#00a6c0", "#6a8eff", "#2a9d5c", "#7b4fa3", "#7a6a53", "#8d99ae", "#333333")


def _colours(data: Data) -> dict[str, str]:
    colours: dict[str, str] = {}
    for palette, ours in ((_OURS, True), (_PEERS, False)):
        names = [name for name in data["backends"] if is_ours(name) == ours]
        colours |= {name: palette[index % len(palette)] for index, name in enumerate(names)}
    return colours


def _panels(count: int, width: float, title: str) -> tuple[Figure, list[Any]]:
    columns, rows = min(count, _COLUMNS), math.ceil(count / _COLUMNS)
    figure = Figure(figsize=(max(8, columns * width), 1 + 3.2 * rows), layout="constrained")
    figure.suptitle(title)
    panels = [figure.add_subplot(rows, columns, 1 + place) for place in range(count)]
    for panel in panels:
        panel.spines[["top", "right"]].set_visible(False)
    return figure, panels


def _token_axis(panel: Any, data: Data) -> None:
    panel.set_xlim(data["tokens"][0] / 1.5, data["tokens"][-1] * 1.5)
    panel.set_xscale("log", base=2)
    panel.set_xticks(data["tokens"], map(str, data["tokens"]))
    panel.set_xlabel("tokens")
    panel.grid(alpha=0.25)


def headline(data: Data) -> Figure:
    found = points(data, "ours-int8", "even")
    title = f"MoE layer on {place(data)}: {mean_speedup(found):.2f}x (geometric mean)"
    figure, [panel] = _panels(1, 8, title)
    for shape in data["shapes"]:
        own = [point for point in found if point.ours["shape"] == shape]
        panel.plot([p.ours["tokens"] for p in own], [p.speedup for p in own], "o-", label=shape)
    panel.axhline(1, color="black", linewidth=1, label="fastest other back end")
    panel.set_ylabel("speed-up of w4a8_moe, INT8")
    panel.set_ylim(bottom=0)
    panel.legend(frameon=False, ncols=3, loc="lower center")
    _token_axis(panel, data)
    return figure


def layers(data: Data, routing: str | None) -> Figure:
    """The floor over the time; for the norm, that is its share of memory bandwidth."""
    title = tables.TITLES[data["suite"]] + (f", {routing} routing," if routing else "")
    figure, panels = _panels(len(data["shapes"]), 3.6, f"{title} on {place(data)}")
    for panel, shape in zip(panels, data["shapes"], strict=True):
        for name, colour in _colours(data).items():
            rows = sorted(
                good_rows(data, backend=name, shape=shape, routing=routing), key=lambda r: r["tokens"]
            )
            shares = [(floor_microseconds(row, data["card"]) or 0) / row["microseconds"] for row in rows]
            style = "o-" if is_ours(name) else ".--"
            panel.plot([row["tokens"] for row in rows], shares, style, color=colour, label=name)
        panel.set_title(shape)
        panel.set_ylim(0, max(1.05, panel.get_ylim()[1]))
        _token_axis(panel, data)
    panels[0].set_ylabel("floor / time (higher is faster)")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    return figure


def engine(data: Data, shape: str) -> Figure:
    rows, colours = good_rows(data, shape=shape)[::-1], _colours(data)
    names, titles = [row["backend"] for row in rows], engine_figures(rows)
    figure, panels = _panels(len(titles), 4, f"Whole engine, {shape}, on {place(data)}")
    for panel, (key, title) in zip(panels, titles.items(), strict=True):
        bars = panel.barh(names, [row[key] for row in rows], color=[colours[name] for name in names])
        panel.bar_label(bars, fmt="%.5g", padding=2)
        panel.set_title(title)
        panel.locator_params(axis="x", nbins=4)
        panel.tick_params(labelleft=panel is panels[0])
    return figure


def figures(data: Data) -> Iterator[tuple[str, Figure]]:
    if data["suite"] in ENGINE_SUITES:
        yield from ((f"engine-{shape}", engine(data, shape)) for shape in data["shapes"])
        return
    if data["suite"] == "moe" and points(data, "ours-int8", "even"):
        yield "headline", headline(data)
    if "tops" in data["card"]:
        for routing in routings(data):
            yield data["suite"] + (f"-{routing}" if routing else ""), layers(data, routing)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m eval.speed.plot", description=__doc__)
    parser.add_argument("data", type=Path, help="the benchmark's --out folder")
    parser.add_argument("--out", type=Path, help="where to write; by default beside the data")
    options = parser.parse_args(arguments)
    if not (files := results.read(options.data)):
        parser.error(f"{options.data} holds no data files")
    out = options.out or options.data
    out.mkdir(parents=True, exist_ok=True)
    (out / "tables.md").write_text(tables.markdown(files))
    for data in files.values():
        for name, figure in figures(data):
            figure.savefig(out / f"{name}.png", dpi=100)
    print(summary(files))


if __name__ == "__main__":
    main()
