"""Weights, inputs and comparisons for the kernel tests, which run on the GPU or in Triton's interpreter."""

import os

import pytest
import torch

from vllm_w4a8.kernels import backends, ops, reference
from vllm_w4a8.kernels.moe import Activation, MoECall, RouterLogits, SharedExpert, pipeline
from vllm_w4a8.kernels.quant_types import INT4, MXFP4, NVFP4, Element, QuantType
from vllm_w4a8.kernels.runtime.device import Card, capability
from vllm_w4a8.kernels.tuning.plans import Plan
from vllm_w4a8.kernels.utils import ceil_div
from vllm_w4a8.kernels.weights import Fp4Weight, Int4Weight, pack_nibbles
from vllm_w4a8.kernels.weights.rtn import quantize_8bit, quantize_int4

ON_GPU = not os.environ.get("TRITON_INTERPRET")
DEVICE = torch.device("cuda:0" if ON_GPU else "cpu")
INT8, FP8 = torch.int8, torch.float8_e4m3fn
MODEL = torch.bfloat16 if ON_GPU else torch.float16  # the interpreter rounds to bfloat16 wrongly
HOPPER_TILES, AMPERE_TILES, TRITON_TILES = backends.HOPPER.tiles, backends.AMPERE.tiles, backends.TRITON.tiles

# By their datasheets.
CARDS = {
    "H100": Card(90, 132, 1980.0, 3.35e6),
    "H200": Card(90, 132, 1980.0, 4.81e6),
    "A100": Card(80, 108, 1410.0, 2.04e6),
    "RTX 3090": Card(86, 82, 1695.0, 0.936e6),
    "RTX 5090": Card(120, 170, 2410.0, 1.79e6),
}

needs_hopper = pytest.mark.skipif(capability(DEVICE) != 90, reason="needs a Hopper GPU")
slow_without_a_gpu = () if ON_GPU else pytest.mark.slow
needs_fp8 = pytest.mark.skipif(0 < capability(DEVICE) < 89, reason="this GPU has no FP8")
each_dtype = pytest.mark.parametrize("dtype", [INT8, pytest.param(FP8, marks=needs_fp8)], ids=["int8", "fp8"])
FP4_TYPES = {"mxfp4": MXFP4, "nvfp4": NVFP4}  # these names stand wherever INT4's group size can
each_fp4 = pytest.mark.parametrize("group", FP4_TYPES)
SILU, OAI, RELU2 = (
    Activation(),
    Activation(alpha=1.702, beta=1.0, limit=1.0),
    Activation("relu2", gated=False),
)
CUDA_BACKENDS = [pytest.param("hopper", marks=needs_hopper), pytest.param("ampere", marks=slow_without_a_gpu)]
each_backend = pytest.mark.parametrize("backend", ["triton", *CUDA_BACKENDS])
each_cuda_backend = pytest.mark.parametrize("backend", CUDA_BACKENDS)
each_triton_tile = pytest.mark.parametrize("tile", TRITON_TILES, ids=str)
each_tile = pytest.mark.parametrize(
    "tile",
    [
        *TRITON_TILES,
        *(pytest.param(tile, marks=needs_hopper) for tile in HOPPER_TILES),
        *(pytest.param(tile, marks=slow_without_a_gpu) for tile in AMPERE_TILES),
    ],
    ids=str,
)


def backend_of(tile):
    return next(name for name, backend in backends.ON_GPU.items() if isinstance(tile, backend.tile_type))


def random(*shape):
    return torch.randn(shape, device=DEVICE).to(MODEL)


def _random_fp4(shape, kind, uneven):
    """A few groups are too small to fold exactly. NVFP4's scales have every mantissa."""
    *rows, columns = shape
    exponents = 8.6 - 2 * torch.rand(*rows, ceil_div(columns, kind.group.k), device=DEVICE)
    if uneven:
        exponents[..., 1:] -= 15
    else:
        exponents[..., 7::61, 1:2] -= 3
    scales = exponents.exp2().to(kind.scale_dtype).view(torch.uint8)
    codes = pack_nibbles(torch.randint(16, shape, dtype=torch.uint8, device=DEVICE))
    row_scales = (torch.rand(rows, device=DEVICE) + 1) / (1000 * columns**0.5)
    return Fp4Weight(codes, scales, row_scales, kind, columns)


def random_weight(*shape, group=128, zeros=True, uneven=False):
    """Scales of both signs, sized so that unit inputs give unit outputs. Uneven ones cannot be folded."""
    if group in FP4_TYPES:
        return _random_fp4(shape, FP4_TYPES[group], uneven)
    *rows, columns = shape
    groups = (*rows, ceil_div(columns, group))
    signs = torch.randint(2, groups, device=DEVICE) * 2 - 1
    scales = (torch.rand(groups, device=DEVICE) + 1) * signs / (8 * columns**0.5)
    if uneven:
        scales[..., 1:] /= 300
    codes = pack_nibbles(torch.randint(16, shape, dtype=torch.uint8, device=DEVICE))
    points = torch.randint(16, groups, dtype=torch.uint8, device=DEVICE) if zeros else None
    return Int4Weight(codes, scales.bfloat16(), points, group, columns)


def round_trip(weight, bits=4, group_size=64, activations="int8"):
    """The float32 values that `weight` [..., N, K] has once the loader has rounded it to 4 or 8 bits.

    `group_size` matters to 4-bit weights only, and `activations` to 8-bit ones, which take that type.
    """
    if bits == 4:
        return quantize_int4(weight, group_size).dequantize()
    return quantize_8bit(weight, Element.of({"int8": INT8, "fp8": FP8}[activations])).dequantize()


def per_token(dtype):
    return QuantType(Element.of(dtype))


def weight_format(experts, n, k, backend, dtype=INT8, group=128, **options):
    weight = FP4_TYPES.get(group) or QuantType.grouped(INT4, group)
    return ops.weight_format(
        experts=experts, n=n, k=k, weight=weight, activation=per_token(dtype), backend=backend, **options
    )


def prepare(weight, dtype, backend, gated=False, **options):
    prepared = ops.prepare(weight, per_token(dtype), backend=backend, gated=gated, **options)
    assert prepared.format.backend == backend
    return prepared


def served(weight, dtype=INT8):
    """The format, and the weight that the kernels really multiply by."""
    prepared = prepare(weight, dtype, "reference")
    values, form = prepared.values[0].float() * prepared.channel_scales[0, :, None], prepared.format
    if form.exact:
        values *= prepared.group_scales[0].repeat_interleave(form.group_size, -1)[:, : weight.columns]
    return form, values


def moe_call(x, weights, routing, out, **fields):
    return MoECall(x=x, gate_up=weights[0], down=weights[1], routing=routing, out=out, **fields)


def random_shared_expert(hidden, width, dtype, **fields):
    gate_up, down = random(2 * width, hidden) / hidden**0.5, random(hidden, width) / width**0.5
    if dtype.itemsize == 1:
        gate_up, down = (quantize_8bit(weight, Element.of(dtype)) for weight in (gate_up, down))
        fields |= dict(gate_up_scales=gate_up.scales, down_scales=down.scales)
        gate_up, down = gate_up.values, down.values
    return SharedExpert(gate_up=gate_up, down=down, **fields)


def nan_scratch(tokens, top_k, weights, model=MODEL, gathers=False):
    size = ops.moe_scratch_bytes(tokens, top_k, *(weight.format for weight in weights), model, gathers)
    return torch.full((size,), 255, dtype=torch.uint8, device=DEVICE)


def random_rows(tokens, columns, dtype):
    """Quantized rows of different sizes, and their scales."""
    sizes = torch.rand(tokens, 1, device=DEVICE) + 0.5
    return reference.quantize(torch.randn(tokens, columns, device=DEVICE) * sizes, dtype)


def worst_row_error(actual, expected):
    """The largest error of any row, relative to that row. NaN in either makes it NaN."""
    assert actual.shape == expected.shape and actual.dtype == expected.dtype
    actual, expected = actual.double(), expected.double()
    return ((actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-200)).max().item()


# For the worst row and for the whole output. Sums that differ in their last bits can tip the intermediate's
# 8-bit rounding, and where one FP8 value dominates a row, its step is up to an eighth of that row.
TOLERANCES = {INT8: (0.012, 0.003), FP8: (0.125, 0.03)}


class Layer:
    """Random experts, prepared for a back end and for the reference."""

    def __init__(
        self,
        backend,
        dtype=INT8,
        count=4,
        hidden=256,
        width=80,
        group=128,
        uneven=False,
        activation=SILU,
        biased=False,
    ):
        self.dtype, self.count, self.hidden = dtype, count, hidden
        gated, self.fields = activation.gated, {"activation": activation}
        gate_up = random_weight(count, (1 + gated) * width, hidden, group=group)
        if biased:
            self.fields |= dict(gate_up_bias=random(count, gate_up.rows), down_bias=random(count, hidden) / 4)
        down = random_weight(count, hidden, width, group=group, uneven=uneven)
        self.weights = (
            prepare(gate_up, dtype, backend, gated),
            prepare(down, dtype, "triton" if uneven else backend),
        )
        self.references = prepare(gate_up, dtype, "reference", gated), prepare(down, dtype, "reference")

    def inputs(self, tokens, top_k=2):
        logits = torch.randn(tokens, self.count, device=DEVICE) + torch.randn(self.count, device=DEVICE)
        return *random_rows(tokens, self.hidden, self.dtype), reference.top_k(
            RouterLogits(logits, top_k, True)
        ).contiguous()

    def run(self, q, scale, routing, tile=None, expert_map=None, down_scale=None):
        """The output and the scratch start as NaN."""
        out = torch.full((len(q), self.hidden), torch.nan, dtype=MODEL, device=DEVICE)
        scratch = nan_scratch(*routing.shape, self.weights)
        call = moe_call(
            q,
            self.weights,
            routing,
            out,
            x_scale=scale,
            expert_map=expert_map,
            down_input_scale=down_scale,
            scratch=scratch,
            **self.fields,
        )
        if tile is None:
            ops.moe(call)
        else:
            pipeline.run(call, Plan(tile.m, (tile, tile)))
        return out

    def check(self, q, scale, routing, tile=None, expert_map=None, down_scale=None):
        actual = self.run(q, scale, routing, tile, expert_map, down_scale)
        expected = torch.empty_like(actual)
        ops.moe(
            moe_call(
                q,
                self.references,
                routing,
                expected,
                x_scale=scale,
                expert_map=expert_map,
                down_input_scale=down_scale,
                **self.fields,
            )
        )
        worst, whole = TOLERANCES[self.dtype]
        assert worst_row_error(actual, expected) < worst
        assert worst_row_error(actual.flatten(), expected.flatten()) < whole
        return actual
