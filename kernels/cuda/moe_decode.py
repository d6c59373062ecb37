"""Builds and launches moe_decode.cu, which takes a MoE layer of a few tokens."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..moe import MoECall, RouterLogits, SharedFormat
from ..moe.shared import MAX_TOKENS
from ..runtime import launch_cache
from ..runtime.device import Card, card, multiprocessors
from ..runtime.nvrtc import Binary, Kernel, Target, compile_source
from ..utils import ceil_div, round_up
from ..weights import BLOCK_K, KernelWeight, LayerFormats, WeightFormat
from .macros import Numerics, RouterKind

_MAX_TOP_K = 16  # a warp each
_MAX_DIVIDEND = 2**21  # of `small_quotient`


class Params(NamedTuple):
    logits: Tensor | None
    padding: Tensor | None
    ids: Tensor | None
    weights: Tensor | None
    expert_map: Tensor | None
    x: Tensor
    row_scales: Tensor | None
    values: Tensor
    group_scales: Tensor
    channel_scales: Tensor
    out: Tensor
    bias: Tensor | None
    choice_bias: Tensor | None
    expert_scales: Tensor | None
    shared_x: Tensor | None
    shared_values: Tensor | None
    shared_scales: Tensor | None
    shared_out: Tensor | None
    gate: Tensor | None
    gate_x: Tensor | None
    router_experts: int
    logit_stride: int
    renormalize: bool
    id_stride: int
    map_size: int
    experts: int
    x_stride: int
    scale_stride: int
    is_quantized: bool
    out_stride: int
    m: int
    max_frags: int
    shared_offset: int


class _SharedOperands(NamedTuple):
    """The shared expert's, in one of the two kernels."""

    x: Tensor | None = None
    values: Tensor | None = None
    scales: Tensor | None = None
    out: Tensor | None = None
    gate: Tensor | None = None
    gate_x: Tensor | None = None


class Grid(NamedTuple):
    """How one of the two kernels is launched; see moe_decode_gemv.cuh."""

    blocks: int
    threads: int
    shared_bytes: int
    m: int
    max_frags: int
    shared_offset: int


class Variant(NamedTuple):
    """What one of the two kernels is compiled for, besides its weight's shape. It serves every batch."""

    numerics: Numerics
    top_k: int
    router: RouterKind
    shared: SharedFormat | None = None
    sum_scale: float = 1.0  # of the routed experts' sum, as the shared one is added


class _Block(NamedTuple):
    """A thread block's choices, its warps for each, and the tiles that a warp fetches ahead."""

    choices: int
    choice_warps: int
    stages: int
    shared_stages: int

    @classmethod
    def of(cls, form: WeightFormat, choices: int, shared: SharedFormat | None) -> "_Block":
        """On Hopper a block of each kernel fits on one multiprocessor. More warps would spill registers."""
        wanted = 8 if shared else 12
        choice_warps, steps = max(wanted // choices, 1), form.padded_k // BLOCK_K
        most = min(4 * wanted // (choices * choice_warps), 4)
        return cls(choices, choice_warps, ceil_div(steps, ceil_div(steps, most)), most)

    @property
    def warps(self) -> int:
        return self.choices * self.choice_warps

    def struct_bytes(self, form: WeightFormat) -> int:
        """Of `Shared`."""
        inputs = self.choices * form.padded_k // BLOCK_K * (BLOCK_K + 32)
        return round_up(384 + self.warps * self.stages * (1024 + 32 * form.scale_words) + inputs, 128)


def _shared_expert_bytes(
    shared: SharedFormat, hidden: int, tokens: int, channels: int, block: _Block, down: bool
) -> int:
    """Of shared memory, for a block that has this many tokens and channels; see moe_decode_shared.cuh."""
    columns, octets = (shared.width, channels // 8) if down else (hidden, ceil_div(channels, 4))
    unquantized = 2 * shared.width if down and shared.bits == 8 else 16
    state = 48 + round_up(4 * ceil_div(hidden, 256), 16) + unquantized
    inputs = tokens * (round_up(columns * shared.bits // 8, 128) + 16)
    sums = 32 * (octets + (block.warps + octets) * tokens)
    return block.warps * block.shared_stages * 1024 + state + inputs + sums


def _grid(
    target: Target,
    form: WeightFormat,
    tokens: int,
    top_k: int,
    processors: int,
    shared: SharedFormat | None,
    down: bool,
) -> Grid:
    """Each multiprocessor gets as many blocks: more than one if a block's sums would not fit."""
    m, choices = (tokens, top_k) if down else (tokens * top_k, 1)  # rows of output, and the experts in each
    frags, steps, block = form.n // 16, form.padded_k // BLOCK_K, _Block.of(form, choices, shared)
    parts = ceil_div(steps, block.stages) if form.activation.element.floating else 1
    long_down = down and m * choices * frags * steps > 200 * processors
    least = max(ceil_div(m, processors), 1 + long_down)
    for each in range(least, 4 * least + 1):
        blocks = min(each * processors, m * frags)
        max_frags = ceil_div(frags, blocks // m)
        size = block.struct_bytes(form) + choices * 64 * max_frags * (1 + parts)
        offset = round_up(size, 128)
        if shared is not None:
            part = (form.n, 1, 16 * max_frags) if down else (form.k, tokens, ceil_div(shared.width, blocks))
            size = offset + _shared_expert_bytes(shared, *part, block, down)
        if size <= target.shared_bytes:
            break
    if down or blocks <= processors:  # so that no third block, or no second, lands on an idle multiprocessor
        size = max(size, target.shared_bytes // (3 if down else 2))
    return Grid(
        blocks=blocks,
        threads=32 * block.warps,
        shared_bytes=size,
        m=m,
        max_frags=max_frags,
        shared_offset=offset,
    )


@functools.cache
def _grids(
    tokens: int, top_k: int, layer: LayerFormats, device: torch.device, shared: SharedFormat | None
) -> tuple[Grid, Grid] | None:
    """None if these kernels cannot take the layer."""
    (gate_up, down), processors, target = layer, multiprocessors(device), Target.of(device)
    if top_k > _MAX_TOP_K or (shared is not None and (tokens > MAX_TOKENS or shared.width % 16)):
        return None
    both = (
        _grid(target, gate_up, tokens, top_k, processors, shared, down=False),
        _grid(target, down, tokens, top_k, processors, shared, down=True),
    )
    fits = all(
        grid.shared_bytes <= target.shared_bytes
        and ceil_div(grid.blocks, grid.m) * form.n // 16 < _MAX_DIVIDEND
        and form.packed_bytes < 2**31 * form.experts  # offsets within an expert have 32 bits
        for grid, form in zip(both, layer, strict=True)
    )
    return both if fits else None


def build(target: Target, form: WeightFormat, variant: Variant) -> Binary:
    """This needs no GPU."""
    choices = 1 if variant.numerics.activation else variant.top_k
    block = _Block.of(form, choices, variant.shared)
    sizes = {"K": form.k, "FRAGS_N": form.n // 16, "TOP_K": variant.top_k}
    sizes |= {
        "STAGES": block.stages,
        "CHOICE_WARPS": block.choice_warps,
        "STRUCT_BYTES": block.struct_bytes(form),
    }
    width, bits = variant.shared or (0, 0)
    shared = {
        "SHARED_WIDTH": width,
        "SHARED_BITS": bits,
        "SHARED_STAGES": block.shared_stages,
        "SUM_SCALE": float(variant.sum_scale),
    }
    macros = {**variant.numerics.macros(), **variant.router.macros(), **sizes, **shared}
    return compile_source("moe_decode.cu", target, Params, macros)


@functools.cache
def _kernel(device: torch.device, form: WeightFormat, variant: Variant) -> Kernel:
    target = Target.of(device)
    kernel = Kernel(build(target, form, variant), "moe_decode", target.shared_bytes)
    kernel.prefer_shared_memory()
    return kernel


def _shared_operands(call: MoECall) -> tuple[_SharedOperands, _SharedOperands]:
    """For 8-bit weights, the call's x must be quantized."""
    if (shared := call.shared) is None:
        return _SharedOperands(), _SharedOperands()
    (width, bits), wide = shared.format, call.x if shared.unquantized is None else shared.unquantized
    hidden = launch_cache.temporary(wide, (len(wide), width), wide.dtype)
    return (
        _SharedOperands(
            call.x if bits == 8 else wide, shared.gate_up, shared.gate_up_scales, hidden, shared.gate
        ),
        _SharedOperands(hidden, shared.down, shared.down_scales, None, shared.gate, wide),
    )


@dataclass(frozen=True)
class MoEDecode:
    """The `DecodeKernels` of one GPU generation."""

    beats_tiles: Callable[[int, int, int, LayerFormats, Card], bool]  # that generation's heuristic

    def takes(
        self,
        tokens: int,
        top_k: int,
        layer: LayerFormats,
        device: torch.device,
        shared: SharedFormat | None = None,
    ) -> bool:
        """They split K among warps, so floats are added in another order than in a tile."""
        splits_k = layer[0].allows_split_k and layer[1].allows_split_k
        return splits_k and _grids(tokens, top_k, layer, device, shared) is not None

    def is_faster(
        self, tokens: int, top_k: int, routed: int, layer: LayerFormats, device: torch.device
    ) -> bool:
        return self.beats_tiles(tokens, top_k, routed, layer, card(device))

    def variant(self, call: MoECall) -> tuple[Variant, Variant]:
        (gate_up, down), dtype = call.formats, call.out.dtype
        shared, scale = (call.shared.format, call.shared.routed_scale) if call.shared else (None, 1.0)
        rest = call.routing.shape[1], RouterKind.of(call.routing), shared
        return (
            Variant(Numerics.of(gate_up, dtype, call.activation, call.gate_up_bias is not None), *rest),
            Variant(Numerics.of(down, dtype, None, call.down_bias is not None), *rest, scale),
        )

    def load(self, call: MoECall) -> None:
        for form, variant in zip(call.formats, self.variant(call), strict=True):
            _kernel(call.x.device, form, variant)

    def run(self, call: MoECall, hidden: Tensor) -> None:
        (first, second), x, shared = self.variant(call), call.x, _shared_operands(call)
        grids = _grids(*call.routing.shape, call.formats, x.device, first.shared)
        assert grids is not None
        scales = call.input_scale if call.x_scale is None else call.x_scale
        self._launch(
            call,
            call.gate_up,
            first,
            grids[0],
            shared[0],
            x=x,
            scales=scales,
            bias=call.gate_up_bias,
            out=hidden,
        )
        x, scales = hidden.view(len(x), -1), call.down_input_scale
        self._launch(
            call,
            call.down,
            second,
            grids[1],
            shared[1],
            x=x,
            scales=scales,
            bias=call.down_bias,
            out=call.out,
        )

    def _launch(
        self,
        call: MoECall,
        weight: KernelWeight,
        variant: Variant,
        grid: Grid,
        shared: _SharedOperands,
        *,
        x: Tensor,
        scales: Tensor | None,
        bias: Tensor | None,
        out: Tensor,
    ) -> None:
        """One of the two kernels. x has a row for each token: its input, or all its intermediates."""
        routing, x_stride = call.routing, x.stride(0) * x.itemsize
        if x_stride % 16 or x.data_ptr() % 16:
            raise ValueError("the CUDA kernels need rows of activations that start on 16-byte boundaries")
        router, chosen = (routing, None) if isinstance(routing, RouterLogits) else (None, routing)
        params = Params(
            logits=router.logits if router else None,
            padding=router.padding if router else None,
            ids=chosen.ids if chosen else None,
            weights=chosen.weights if chosen else None,
            expert_map=call.expert_map,
            x=x,
            row_scales=scales,
            values=weight.values,
            group_scales=weight.group_scales,
            channel_scales=weight.channel_scales,
            out=out,
            bias=bias,
            choice_bias=router.bias if router else None,
            expert_scales=router.expert_scales if router else None,
            shared_x=shared.x,
            shared_values=shared.values,
            shared_scales=shared.scales,
            shared_out=shared.out,
            gate=shared.gate,
            gate_x=shared.gate_x,
            router_experts=router.logits.shape[1] if router else 0,
            logit_stride=router.logits.stride(0) if router else 0,
            renormalize=router.renormalize if router else False,
            id_stride=chosen.ids.itemsize // 4 if chosen else 0,
            map_size=0 if call.expert_map is None else len(call.expert_map),
            experts=weight.format.experts,
            x_stride=x_stride,
            scale_stride=scales is not None and scales.numel() > 1,
            is_quantized=x.itemsize == 1,
            out_stride=out.stride(0),
            m=grid.m,
            max_frags=grid.max_frags,
            shared_offset=grid.shared_offset,
        )
        kernel = _kernel(x.device, weight.format, variant)
        kernel.launch(params, blocks=grid.blocks, threads=grid.threads, shared_bytes=grid.shared_bytes)
