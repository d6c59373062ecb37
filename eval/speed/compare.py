"""Holds one of our back ends against the fastest peer at each point. A row with a failure never counts."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from .backends import BACKENDS, BITS, is_ours
from .plan import Row, applies
from .results import Data
from .shapes import MOE_SUITES, ROUTINGS

# The engine's figures, and whether more is better.
ENGINE_FIGURES = {
    "prefill_tokens_per_s": ("Prefill, tokens/s", True),
    "graph_prefill_tokens_per_s": ("Prefill in graphs, tokens/s", True),
    "batch_1_ms": ("Batch 1, ms per token", False),
    "batch_64_ms": ("Batch 64, ms per token", False),
}


@dataclass(frozen=True)
class Point:
    ours: Row
    peer: Row

    @property
    def speedup(self) -> float:
        return float(self.peer["microseconds"] / self.ours["microseconds"])

    def __str__(self) -> str:
        return f"{self.speedup:.2f}x at {self.ours['shape']}/{self.ours['tokens']} ({self.peer['backend']})"


def good_rows(data: Data, **fields: object) -> list[Row]:
    """The rows that were checked and timed, and that have these values."""
    rows = (row for row in data["rows"] if "failure" not in row)
    return [row for row in rows if all(row.get(key) == value for key, value in fields.items())]


def routings(data: Data) -> Sequence[str | None]:
    return list(ROUTINGS) if data["suite"] in MOE_SUITES else [None]


def ours_in(data: Data) -> list[str]:
    return [name for name in data["backends"] if is_ours(name)]


def points(data: Data, ours: str, routing: str | None = None, among: str = "") -> list[Point]:
    """Only peers that have `among` in their name take part."""
    found = []
    for shape in data["shapes"]:
        for tokens in data["tokens"]:
            rows = good_rows(data, shape=shape, tokens=tokens, routing=routing)
            peers = [row for row in rows if not is_ours(row["backend"]) and among in row["backend"]]
            best = min(peers, key=lambda row: row["microseconds"], default=None)
            found += [Point(row, best) for row in rows if best and row["backend"] == ours]
    return found


def mean_speedup(found: Sequence[Point]) -> float:
    return statistics.geometric_mean(point.speedup for point in found)


def floor_microseconds(row: Row, card: Row) -> float | None:
    """The larger of the time to move the bytes, with weights at 4 bits, and the time to multiply."""
    if "tops" not in card:
        return None
    moved = row["bytes"] if "bytes" in row else row["weights"] * BITS[row.get("form", "int4")] / 8
    return float(max(moved / card["gb_per_s"] / 1e3, row.get("operations", 0) / card["tops"] / 1e6))


def engine_figures(rows: Sequence[Row]) -> dict[str, str]:
    """The titles of the figures that all these rows have. A file from an earlier release has fewer."""
    return {key: title for key, (title, _) in ENGINE_FIGURES.items() if all(key in row for row in rows)}


def time_ratio(figure: str, value: float, other: float) -> float:
    """How many times as long the engine takes at one value of a figure as at another."""
    more_is_better = ENGINE_FIGURES[figure][1]
    return other / value if more_is_better else value / other


def gpu_figures(row: Row) -> Row:
    """An engine's row as it would be if the GPU never waited for the host."""
    if "gpu" in row:
        return {**row, **row["gpu"]}
    shares = row["gpu_busy"].items()  # all that a file from an earlier release has
    return row | {key: row[key] * (1 / share if ENGINE_FIGURES[key][1] else share) for key, share in shares}


def engine_peers(data: Data, shape: str, fp8_attention: bool = False) -> list[Row]:
    """Stock vLLM's rows for the weights that ours were given, or for a copy with FP8 attention."""
    peers = (row for row in good_rows(data, shape=shape) if not is_ours(row["backend"]))
    return [row for row in peers if BACKENDS[row["backend"]].fp8_attention == fp8_attention]


def engine_speedup(ours: Row, others: Sequence[Row], figure: str) -> tuple[float, Row]:
    """Over the best of `others` at this figure; returns that row too."""
    best = min(others, key=lambda row: time_ratio(figure, row[figure], ours[figure]))
    return time_ratio(figure, best[figure], ours[figure]), best


def gaps(data: Data) -> list[str]:
    """Every failure, and every back end that lacks a point."""
    lines: dict[tuple[str, str], list[str]] = {}
    for row in data["rows"]:
        if "failure" in row:
            place = "/".join(str(row[key]) for key in ("shape", "routing", "tokens") if key in row)
            lines.setdefault((row["backend"], row["failure"]), []).append(place)
    found = [
        f"{name}: {failure}" + (f" (at {', '.join(places)})" if any(places) else "")
        for (name, failure), places in lines.items()
    ]
    for name in data["backends"]:
        shapes = [shape for shape in data["shapes"] if applies(data["suite"], name, shape)]
        wanted = len(shapes) * max(1, len(data["tokens"])) * len(routings(data))
        if (count := len(good_rows(data, backend=name))) < wanted:
            found.append(f"{name}: has {count} of {wanted} points")
    if "failure" in data["card"]:
        found.append(f"the card's ceilings: {data['card']['failure']}")
    return found
