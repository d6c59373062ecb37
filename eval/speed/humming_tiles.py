"""Spares Humming the kernels that a benchmark of single layers never runs.

Humming picks a kernel from a table by the number of rows, and compiles the whole table on first use. Taking
out the other entries changes no choice: a row count that has no entry is an error in its launcher.
"""

from collections.abc import Collection
from typing import Any


def compile_only(rows: Collection[int]) -> None:
    from humming.tune.base import DeviceHeuristics

    whole_table = DeviceHeuristics.get_configs.__func__
    wanted = {1, *rows}  # the launcher always looks up one row too

    def table(cls: type, *args: Any, **kwargs: Any) -> list[Any]:
        entries = whole_table(cls, *args, **kwargs)
        return [entry for entry in entries if any(entry[0] < count <= entry[1] for count in wanted)]

    DeviceHeuristics.get_configs = classmethod(table)
