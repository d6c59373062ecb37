"""Builds and launches moe_decode.cu, which takes a MoE layer of a few tokens."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..moe import MoECall, RouterLogits
from ..runtime.device import Card, card, multiprocessors
from ..runtime.nvrtc import Binary, Kernel, Target, compile_source
from ..utils import ceil_div
from ..weights import BLOCK_K, KernelWeight, LayerFormats, WeightFormat
from .macros import Numerics, RouterKind

_MAX_WARPS = 16  # in a thread block
_STAGES = 3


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
    warps_n: int
    warps_k: int
    max_frags: int


class Grid(NamedTuple):
    """How one of the two kernels is launched; see moe_decode_gemv.cuh."""

    blocks: int
    threads: int
    shared_bytes: int
    m: int
    warps_n: int
    warps_k: int
    max_frags: int


class Variant(NamedTuple):
    """What one of the two kernels is compiled for, besides its weight's shape. It serves every batch."""

    numerics: Numerics
    top_k: int
    router: RouterKind


def _grid(target: Target, form: WeightFormat, m: int, choices: int, processors: int, down: bool) -> Grid:
    """For `m` rows of output, each the sum over `choices` experts.

    Each multiprocessor gets the same number of blocks, whose warps share the work as evenly as they can.
    """
    frags, steps = form.n // 16, form.padded_k // BLOCK_K
    long_down = down and m * choices * frags * steps > 200 * processors
    blocks = min(max(ceil_div(m, processors), 1 + long_down) * processors, m * frags)
    max_frags, warps = ceil_div(frags, blocks // m), _MAX_WARPS // choices
    warps_n, warps_k = min(
        ((n, min(warps // n, steps)) for n in range(min(max_frags, warps), 0, -1)),
        key=lambda pair: ceil_div(max_frags, pair[0]) * (ceil_div(steps, pair[1]) + 0.2) + 0.15 * pair[1],
    )
    warps, tile_bytes = choices * warps_n * warps_k, 1024 + 32 * form.scale_words
    shared = 384 + warps * _STAGES * tile_bytes + choices * (form.padded_k + 64 * max_frags * (1 + warps_k))
    if not down and blocks <= processors:  # over half, or two might land on one multiprocessor
        shared = max(shared, target.shared_bytes // 2)
    return Grid(
        blocks=blocks,
        threads=32 * warps,
        shared_bytes=shared,
        m=m,
        warps_n=warps_n,
        warps_k=warps_k,
        max_frags=max_frags,
    )


@functools.cache
def _grids(tokens: int, top_k: int, layer: LayerFormats, device: torch.device) -> tuple[Grid, Grid] | None:
    """None if these kernels cannot take the layer."""
    (gate_up, down), processors, target = layer, multiprocessors(device), Target.of(device)
    if top_k > _MAX_WARPS:
        return None
    both = (
        _grid(target, gate_up, tokens * top_k, 1, processors, down=False),
        _grid(target, down, tokens, top_k, processors, down=True),
    )
    return both if all(grid.shared_bytes <= target.shared_bytes for grid in both) else None


def build(target: Target, form: WeightFormat, variant: Variant) -> Binary:
    """This needs no GPU."""
    sizes = {"K": form.k, "FRAGS_N": form.n // 16, "TOP_K": variant.top_k, "STAGES": _STAGES}
    macros = {**variant.numerics.macros(), **variant.router.macros(), **sizes}
    return compile_source("moe_decode.cu", target, Params, macros)


@functools.cache
def _kernel(device: torch.device, form: WeightFormat, variant: Variant) -> Kernel:
    target = Target.of(device)
    kernel = Kernel(build(target, form, variant), "moe_decode", target.shared_bytes)
    kernel.prefer_shared_memory()
    return kernel


@dataclass(frozen=True)
class MoEDecode:
    """The `DecodeKernels` of one GPU generation."""

    beats_tiles: Callable[[int, int, int, LayerFormats, Card], bool]  # that generation's heuristic

    def takes(self, tokens: int, top_k: int, layer: LayerFormats, device: torch.device) -> bool:
        """They split K among warps, in a way that depends on the batch."""
        splits_k = layer[0].allows_split_k and layer[1].allows_split_k
        return splits_k and _grids(tokens, top_k, layer, device) is not None

    def is_faster(
        self, tokens: int, top_k: int, routed: int, layer: LayerFormats, device: torch.device
    ) -> bool:
        return self.beats_tiles(tokens, top_k, routed, layer, card(device))

    def variant(self, call: MoECall) -> tuple[Variant, Variant]:
        (gate_up, down), dtype = call.formats, call.out.dtype
        routing = call.routing.shape[1], RouterKind.of(call.routing)
        return (
            Variant(Numerics.of(gate_up, dtype, call.activation, call.gate_up_bias is not None), *routing),
            Variant(Numerics.of(down, dtype, None, call.down_bias is not None), *routing),
        )

    def load(self, call: MoECall) -> None:
        for form, variant in zip(call.formats, self.variant(call), strict=True):
            _kernel(call.x.device, form, variant)

    def run(self, call: MoECall, hidden: Tensor) -> None:
        grids = _grids(*call.routing.shape, call.formats, call.x.device)
        assert grids is not None
        (first, second), x = self.variant(call), call.x
        scales = call.input_scale if call.x_scale is None else call.x_scale
        self._launch(
            call, call.gate_up, first, grids[0], x=x, scales=scales, bias=call.gate_up_bias, out=hidden
        )
        x, scales = hidden.view(len(x), -1), call.down_input_scale
        self._launch(call, call.down, second, grids[1], x=x, scales=scales, bias=call.down_bias, out=call.out)

    def _launch(
        self,
        call: MoECall,
        weight: KernelWeight,
        variant: Variant,
        grid: Grid,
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
            warps_n=grid.warps_n,
            warps_k=grid.warps_k,
            max_frags=grid.max_frags,
        )
        kernel = _kernel(x.device, weight.format, variant)
        kernel.launch(params, blocks=grid.blocks, threads=grid.threads, shared_bytes=grid.shared_bytes)
