"""Launches a Triton kernel, so that `launch_cache` can replay it."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from . import launch_cache
from .device import triton_options


def launch(kernel: Any, grid: tuple[int, ...], /, **named: Any) -> None:
    """`kernel[grid](...)` with the options of the first argument's card. An empty grid only loads."""
    device = named[kernel.arg_names[0]].device
    named |= triton_options(device)
    compiled = kernel[grid](**named)
    if 0 in grid or not launch_cache.recording():
        return
    if compiled is None:  # the interpreter
        return launch_cache.note(None, ())
    values = [named[name] for name in kernel.arg_names]
    places = [place for place, value in enumerate(values) if isinstance(value, Tensor)]
    constants: list[Any] = [None if isinstance(value, Tensor) else value for value in values]
    # Triton's launcher itself, without the metadata and the two hooks that only its profiler reads.
    where = *(*grid, 1, 1)[:3], launch_cache.current_stream(device.index)
    fixed = *where, compiled.function, compiled.packed_metadata, None, None, None

    def again(addresses: Sequence[int]) -> None:
        filled = constants.copy()
        for place, address in zip(places, addresses, strict=True):
            filled[place] = address
        compiled.run(*fixed, *filled)

    launch_cache.note(again, [values[place] for place in places])
