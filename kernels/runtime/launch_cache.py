"""Replays an op's launches on other tensors, without the Python that worked them out.

Outside CUDA graphs the host can set the pace, and a model's layers all ask for the same launches. So the
first call is recorded, with each pointer as a place in one of the op's tensors. A later call whose tensors
have the same shapes, strides, types and alignments only fills in their addresses.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, fields, is_dataclass
from operator import attrgetter, itemgetter
from typing import Any, TypeVar

import torch
import triton
from torch import Tensor

from ..moe import Activation, Scoring
from ..weights import KernelWeight, WeightFormat

T = TypeVar("T")
Launch = Callable[[Sequence[int]], None]  # starts one kernel, given its pointers

_ALIGNMENT = 256  # no launcher looks at more of an address
_MAX_RECIPES = 512  # a step needs a few, and the next one mostly has another number of tokens


@dataclass
class _Recipe:
    """A replay lists the addresses of the op's tensors, the temporaries, `inner` in reverse, and null."""

    launches: list[tuple[Launch, itemgetter]] = field(
        default_factory=list
    )  # each picks its pointers from them
    inner: list[tuple[int, int]] = field(default_factory=list)  # (tensor, offset) of pointers past a start
    temporaries: list[int] = field(default_factory=list)  # their bytes
    spans: list[range] = field(default_factory=list)  # the addresses of each tensor, as it was recorded
    held: list[Tensor] = field(default_factory=list)  # while recording, so that no copy takes their place
    complete: bool = True


_PLAIN = frozenset({type, bool, int, float, str, torch.dtype, WeightFormat, Activation, Scoring})
_readers: dict[type, Callable[[Any], tuple[Any, ...]]] = {}
_recipes: dict[Hashable, _Recipe] = {}
_recording: ContextVar[_Recipe | None] = ContextVar("recording", default=None)
calls: Counter[str] = Counter()  # how many were "recorded", and how many "replayed"


def current_stream(device_index: int) -> int:
    """`torch.cuda.current_stream()` would build an object, which takes as long as a launch."""
    return int(triton.runtime.driver.active.get_current_stream(device_index)) if device_index >= 0 else 0


def run(
    work: Callable[[], None],
    facts: Hashable,
    tensors: Sequence[Tensor | None],
    implied: Sequence[Tensor] = (),
) -> None:
    """Call `work`, or replay the launches that it made for the same `facts` and for tensors like these.

    The shapes and types of the `implied` tensors follow from the rest, and are not compared. `work` must
    depend on nothing else, and write to tensors only by launches. If a launch reads any other tensor, such as
    a contiguous copy, `work` is called every time.
    """
    first, every = tensors[0], (*tensors, *implied)
    assert first is not None
    addresses = [0 if tensor is None else tensor.data_ptr() for tensor in every]
    forms = [None if t is None else (t.shape, t.stride(), t.dtype, t.get_device()) for t in tensors]
    alignments = bytes([address % _ALIGNMENT for address in addresses])
    devices = [tensor.get_device() for tensor in implied]
    _replay_or_record(work, [facts, alignments, *forms, *devices], first, every, addresses)


def run_described(work: Callable[[T], None], call: T) -> None:
    """`run` for `work(call)`, with the facts and tensors that the dataclass `call` holds."""
    if (description := describe(call)) is None:
        return work(call)
    key, tensors, addresses = description
    _replay_or_record(lambda: work(call), key, tensors[0], tensors, addresses)


def describe(call: object) -> tuple[list[object], list[Tensor], list[int]] | None:
    """A key, the tensors and their addresses, from every field of a dataclass and of those within it.

    None if a field holds what is no tensor, dataclass or plain value: a function may do more than launch.
    This is on the host's hot path, so it makes one pass and calls no helper.
    """
    key: list[object] = []
    tensors, addresses, pending = [], [], [call]
    for item in pending:
        if (read := _readers.get(kind := type(item))) is None:
            if not is_dataclass(kind):
                return None
            read = _readers[kind] = attrgetter("__class__", *(each.name for each in fields(kind)))
        for value in read(item):
            if value is None or (held := type(value)) in _PLAIN:
                key.append(value)
            elif held in _readers or not isinstance(value, Tensor):
                key.append(...)  # its own fields follow
                pending.append(value)
            else:
                tensors.append(value)
                addresses.append(address := value.data_ptr())
                key += address % _ALIGNMENT, value.get_device()
                if kind is not KernelWeight:  # whose format implies these
                    key += value.shape, value.stride(), value.dtype
    return key, tensors, addresses


def _replay_or_record(
    work: Callable[[], None],
    parts: list[object],
    first: Tensor,
    tensors: Sequence[Tensor | None],
    addresses: list[int],
) -> None:
    if _recording.get() is not None:  # an op within an op
        return work()
    parts.append(current_stream(first.get_device()))
    if (recipe := _recipes.get(key := tuple(parts))) is None:
        calls["recorded"] += 1
        return _record(work, key, tensors)
    calls["replayed"] += 1
    if recipe.temporaries:
        temporaries = [first.new_empty(size, dtype=torch.uint8) for size in recipe.temporaries]
        addresses += [tensor.data_ptr() for tensor in temporaries]
    if recipe.inner:
        addresses += [addresses[index] + offset for index, offset in reversed(recipe.inner)]
    addresses.append(0)
    for launch, pick in recipe.launches:
        launch(pick(addresses))


def _record(work: Callable[[], None], key: Hashable, tensors: Sequence[Tensor | None]) -> None:
    recipe = _Recipe(spans=[_span(tensor) for tensor in tensors])
    token = _recording.set(recipe)
    try:
        work()
    finally:
        _recording.reset(token)
        recipe.held.clear()
    if recipe.complete:
        if len(_recipes) >= _MAX_RECIPES:
            forget()
        _recipes[key] = recipe


def recording() -> bool:
    return _recording.get() is not None


def forget() -> None:
    """For when the same call is to make other launches from now on."""
    _recipes.clear()


def temporary(like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """An empty tensor that passes from one launch to another. Each replay gets a new one."""
    tensor = like.new_empty(shape, dtype=dtype)
    if (recipe := _recording.get()) is not None:
        recipe.temporaries.append(tensor.nbytes)
        recipe.spans.append(_span(tensor))
        recipe.held.append(tensor)
    return tensor


def note(launch: Launch | None, pointers: Sequence[Tensor | None]) -> None:
    """Every launcher reports here. `launch` must hold no tensor; None is for one that cannot be replayed."""
    if (recipe := _recording.get()) is None or not recipe.complete:
        return
    places = [_place(recipe, 0 if pointer is None else pointer.data_ptr()) for pointer in pointers]
    if launch is None or None in places or len(places) < 2:  # for one place, `itemgetter` gives no tuple
        recipe.complete = False
    else:
        recipe.launches.append((launch, itemgetter(*places)))


def _place(recipe: _Recipe, address: int) -> int | None:
    """Where a replay lists this address. None if it is in no tensor, or in two that may later part."""
    if not address:
        return -1
    found = [(index, address - span.start) for index, span in enumerate(recipe.spans) if address in span]
    if len(found) != 1:
        return None
    if not found[0][1]:
        return found[0][0]
    if found[0] not in recipe.inner:
        recipe.inner += found
    return -2 - recipe.inner.index(found[0])


def _span(tensor: Tensor | None) -> range:
    if tensor is None or not tensor.numel():
        return range(0)
    start = tensor.data_ptr()
    if tensor.is_contiguous():
        return range(start, start + tensor.nbytes)
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return range(start, start + (last + 1) * tensor.itemsize)
