"""Builds and launches direct.cu, which takes a MoE layer of a few tokens."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from ..device import multiprocessors
from ..routing import Chosen, Logits
from ..weights import BLOCK_COLUMNS, KernelWeight, WeightFormat, ceil_div
from . import route
from .gemm import number_macros
from .runtime import Kernel, compile_source

_WARPS = 16  # at most, in a thread block
_DEPTH = 3
_SHARED_BYTES = 227 * 1024


@dataclass(frozen=True)
class Shape:
    """How one of the two kernels is launched; see direct_cells.cuh."""

    blocks: int
    threads: int
    shared_bytes: int
    owners: int
    abreast: int
    ways: int
    most_slabs: int


def _shape(form: WeightFormat, owners: int, rows: int, processors: int) -> Shape:
    """The same number of blocks on each multiprocessor, whose warps share its cells as evenly as they can."""
    slabs, steps = form.rows // 16, form.padded_columns // BLOCK_COLUMNS
    long_down = not form.gated and owners * rows * slabs * steps > 200 * processors
    blocks = min(max(ceil_div(owners, processors), 1 + long_down) * processors, owners * slabs)
    most, warps = ceil_div(slabs, blocks // owners), _WARPS // rows
    abreast, ways = min(
        ((n, min(warps // n, steps)) for n in range(min(most, warps), 0, -1)),
        key=lambda pair: ceil_div(most, pair[0]) * (ceil_div(steps, pair[1]) + 0.2) + 0.15 * pair[1],
    )
    warps, cell = rows * abreast * ways, 1024 + 32 * BLOCK_COLUMNS // form.group_size
    shared = 384 + warps * _DEPTH * cell + rows * (form.padded_columns + 64 * most * (1 + ways))
    if form.gated and blocks <= processors:  # over half, or two might land on one multiprocessor
        shared = max(shared, _SHARED_BYTES // 2)
    return Shape(blocks, 32 * warps, shared, owners, abreast, ways, most)


@functools.cache
def shapes(
    tokens: int, top_k: int, gate_up: WeightFormat, down: WeightFormat, device: torch.device
) -> tuple[Shape, Shape] | None:
    """None if these kernels cannot take the layer."""
    if not gate_up.gated or top_k > _WARPS or {gate_up.backend, down.backend} != {"hopper"}:
        return None
    processors = multiprocessors(device)
    both = _shape(gate_up, tokens * top_k, 1, processors), _shape(down, tokens, top_k, processors)
    return both if all(shape.shared_bytes <= _SHARED_BYTES for shape in both) else None


def build(
    form: WeightFormat, top_k: int, model_dtype: torch.dtype, logit_kind: tuple[torch.dtype, int]
) -> tuple[bytes, str]:
    """Compile one weight's kernel, which serves every batch. This needs no GPU."""
    macros = number_macros(form.dtype, model_dtype, form.group_size) | route.macros(*logit_kind)
    sizes = {"COLUMNS": form.columns, "SLABS": form.rows // 16, "TOP_K": top_k, "DEPTH": _DEPTH}
    return compile_source("direct.cu", macros | sizes | {"GATED": form.gated}, {})


@functools.cache
def _kernel(
    device: torch.device,
    form: WeightFormat,
    top_k: int,
    model_dtype: torch.dtype,
    logit_kind: tuple[torch.dtype, int],
) -> Kernel:
    kernel = Kernel(build(form, top_k, model_dtype, logit_kind)[0], "direct", _SHARED_BYTES)
    kernel.keep_room()
    return kernel


def load(weight: KernelWeight, model_dtype: torch.dtype, routing: Chosen | Logits) -> Kernel:
    kind = route.logit_kind(routing)
    return _kernel(weight.values.device, weight.format, routing.shape[1], model_dtype, kind)


def _run(
    x: Tensor,
    scales: Tensor | None,
    weight: KernelWeight,
    shape: Shape,
    routing: Chosen | Logits,
    expert_map: Tensor | None,
    out: Tensor,
) -> None:
    """One of the two kernels. x has a row for each token: its input, or all its intermediates."""
    given: tuple[Tensor | None, ...]
    if isinstance(routing, Logits):
        given = routing.logits, routing.padding, None, None
        router = routing.logits.shape[1], routing.logits.stride(0), routing.renormalize, 0
    else:
        given, router = (None, None, routing.ids, routing.weights), (0, 0, False, routing.ids.itemsize // 4)
    form, stride = weight.format, x.stride(0) * x.itemsize
    if stride % 16 or x.data_ptr() % 16:
        raise ValueError("the Hopper kernels need rows of activations that start on 16-byte boundaries")
    pointers = (*given, expert_map, x, scales, *weight.tensors, out)
    numbers = (
        *(*router, 0 if expert_map is None else len(expert_map), form.experts),
        *(stride, scales is not None and scales.numel() > 1, x.itemsize == 1, out.stride(0)),
        *(shape.owners, shape.abreast, shape.ways, shape.most_slabs),
    )
    load(weight, out.dtype, routing).launch(
        shape.blocks, shape.threads, pointers, numbers, shape.shared_bytes
    )


def moe(
    x: Tensor,
    scale: Tensor | None,
    gate_up: KernelWeight,
    down: KernelWeight,
    routing: Chosen | Logits,
    out: Tensor,
    expert_map: Tensor | None,
    down_input_scale: Tensor | None,
    hidden: Tensor,
) -> None:
    """See `ops.moe`. A `scale` beside an unquantized x is static. `hidden` has a row for each slot."""
    both = shapes(*routing.shape, gate_up.format, down.format, x.device)
    assert both is not None
    _run(x, scale, gate_up, both[0], routing, expert_map, hidden)
    _run(hidden.view(len(x), -1), down_input_scale, down, both[1], routing, expert_map, out)
