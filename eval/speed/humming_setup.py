"""Decides which of Humming's kernels are compiled. Call these before a layer is built."""

from collections.abc import Collection
from typing import Any

Entry = list[Any]  # of Humming's table: above how many rows, up to how many, and the kernel's config


def compile_only(rows: Collection[int], cover_the_rest: bool = False) -> None:
    """Spares Humming the kernels that are never timed.

    It picks a kernel from a table by the number of rows, and compiles the whole table on first use. These
    counts keep their kernels. Any other is an error in its launcher, unless `cover_the_rest` lends it one.
    """
    from humming.tune.base import DeviceHeuristics

    whole_table = DeviceHeuristics.get_configs.__func__

    def table(cls: type, *args: Any, **kwargs: Any) -> list[Entry]:
        return narrowed(whole_table(cls, *args, **kwargs), rows, cover_the_rest)

    DeviceHeuristics.get_configs = classmethod(table)


def narrowed(table: list[Entry], rows: Collection[int], cover_the_rest: bool) -> list[Entry]:
    wanted = {1, *rows}  # the launcher always looks up one row too
    kept = [entry for entry in table if any(entry[0] < count <= entry[1] for count in wanted)]
    if not cover_the_rest:
        return kept
    bounds = [0, *(entry[1] for entry in kept[:-1]), table[-1][1]]
    return [[*bounds[place : place + 2], entry[2]] for place, entry in enumerate(kept)]


def build_as(capability: str) -> None:
    """Humming chooses that generation's instructions and tiles, and assembles them for Hopper."""
    from humming.device import DeviceInfo
    from humming.jit.runtime import KernelRuntime

    version = int(capability.replace(".", ""))

    def set_targets(kernel: Any) -> None:
        kernel.sm_version, kernel.sm_version_str = version, "90"

    DeviceInfo.sm_version = property(lambda _: version)
    KernelRuntime.init_sm_version = set_targets
