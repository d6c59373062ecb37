"""Launches a Triton kernel, so that `replay` can repeat it."""

from typing import Any

from torch import Tensor

from .. import replay
from ..device import triton_options


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **named: Any) -> None:
    """`kernel[grid](...)` with the options of the first argument's card. An empty grid only loads."""
    device = arguments[0].device
    named |= triton_options(device)
    compiled = kernel[grid](*arguments, **named)
    if 0 in grid or not replay.recording():
        return
    if compiled is None:  # the interpreter
        return replay.note(None, ())
    values = [*arguments, *(named[name] for name in kernel.arg_names[len(arguments) :])]
    places = [place for place, value in enumerate(values) if isinstance(value, Tensor)]
    constants: list[Any] = [None if isinstance(value, Tensor) else value for value in values]
    start, stream = compiled[(*grid, 1, 1)[:3]], replay.current_stream(device.index)

    def again(addresses: list[int]) -> None:
        filled = constants.copy()
        for place, address in zip(places, addresses, strict=True):
            filled[place] = address
        start(*filled, stream=stream)

    replay.note(again, [values[place] for place in places])
