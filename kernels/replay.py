"""Repeats an op's launches on other tensors, without the Python that worked them out.

Outside CUDA graphs the host can set the pace, and a model's layers all ask for the same launches. So the
first call is recorded, with each pointer as a place in one of the op's tensors. A later call whose tensors
have the same shapes, strides, types and alignments only fills in their addresses.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field

import torch
import triton
from torch import Tensor

Launch = Callable[[list[int]], None]  # starts one kernel, given its pointers

_ALIGNMENT = 256  # no launcher looks at more of an address
_MOST_RECIPES = 512  # a step needs a few, and the next one mostly has another number of tokens


@dataclass
class _Recipe:
    launches: list[tuple[Launch, list[tuple[int, int]]]] = field(default_factory=list)  # (tensor, offset)
    temporaries: list[int] = field(default_factory=list)  # their bytes; they follow the op's own tensors
    spans: list[range] = field(default_factory=list)  # the addresses of each tensor, as it was recorded
    held: list[Tensor] = field(default_factory=list)  # while recording, so that no copy takes their place
    complete: bool = True


_recipes: dict[Hashable, _Recipe] = {}
_recording: ContextVar[_Recipe | None] = ContextVar("recording", default=None)
calls: Counter[str] = Counter()  # how many were "worked out", and how many "repeated"


def current_stream(device_index: int) -> int:
    """`torch.cuda.current_stream()` would build an object, which takes as long as a launch."""
    return int(triton.runtime.driver.active.get_current_stream(device_index)) if device_index >= 0 else 0


def run(
    work: Callable[[], None],
    facts: Hashable,
    tensors: Sequence[Tensor | None],
    implied: Sequence[Tensor] = (),
) -> None:
    """Call `work`, or repeat the launches that it made for the same `facts` and for tensors like these.

    The shapes and types of the `implied` tensors follow from the rest, and are not compared. `work` must
    depend on nothing else, and write to tensors only by launches. If a launch reads any other tensor, such as
    a contiguous copy, `work` is called every time.
    """
    if recording():
        return work()
    first, every = tensors[0], (*tensors, *implied)
    assert first is not None
    addresses = [0 if tensor is None else tensor.data_ptr() for tensor in every]
    forms = [None if t is None else (t.shape, t.stride(), t.dtype, t.get_device()) for t in tensors]
    alignments = bytes([address % _ALIGNMENT for address in addresses])
    devices = [tensor.get_device() for tensor in implied]
    key = (facts, current_stream(first.get_device()), alignments, *forms, *devices)
    if (recipe := _recipes.get(key)) is None:
        calls["worked out"] += 1
        return _record(work, key, every)
    calls["repeated"] += 1
    temporaries = [first.new_empty(size, dtype=torch.uint8) for size in recipe.temporaries]
    addresses += [tensor.data_ptr() for tensor in temporaries]
    addresses.append(0)  # for null pointers
    for launch, places in recipe.launches:
        launch([addresses[index] + offset for index, offset in places])


def _record(work: Callable[[], None], key: Hashable, tensors: Sequence[Tensor | None]) -> None:
    recipe = _Recipe(spans=[_span(tensor) for tensor in tensors])
    token = _recording.set(recipe)
    try:
        work()
    finally:
        _recording.reset(token)
        recipe.held.clear()
    if recipe.complete:
        if len(_recipes) >= _MOST_RECIPES:
            forget()
        _recipes[key] = recipe


def recording() -> bool:
    return _recording.get() is not None


def forget() -> None:
    """For when the same call is to make other launches from now on."""
    _recipes.clear()


def temporary(like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """An empty tensor that passes from one launch to another. Each repeat gets a new one."""
    tensor = like.new_empty(shape, dtype=dtype)
    if (recipe := _recording.get()) is not None:
        recipe.temporaries.append(tensor.nbytes)
        recipe.spans.append(_span(tensor))
        recipe.held.append(tensor)
    return tensor


def note(launch: Launch | None, pointers: Sequence[Tensor | None]) -> None:
    """Every launcher reports here. `launch` must hold no tensor; None is for one that cannot be repeated."""
    if (recipe := _recording.get()) is None or not recipe.complete:
        return
    places = []
    for pointer in pointers:
        address = 0 if pointer is None else pointer.data_ptr()
        found = [(index, address - span.start) for index, span in enumerate(recipe.spans) if address in span]
        if address and len(found) != 1:  # in none, or in two that need not overlap next time
            launch = None
        places.append(found[0] if found else (-1, 0))
    if launch is None:
        recipe.complete = False
    else:
        recipe.launches.append((launch, places))


def _span(tensor: Tensor | None) -> range:
    if tensor is None or not tensor.numel():
        return range(0)
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize)
