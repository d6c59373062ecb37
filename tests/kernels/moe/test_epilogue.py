"""Activations, biases and input maps: the kernels against their references."""

from dataclasses import replace

import pytest
import torch

from tests.support import kernels as k
from vllm_w4a8.kernels import ops, reference
from vllm_w4a8.kernels.moe import Activation, Adapter, Epilogue, RouterLogits, TopK
from vllm_w4a8.kernels.moe.routing import SortedTokens
from vllm_w4a8.kernels.quant_types import Element
from vllm_w4a8.kernels.triton.moe_activation import run_epilogue
from vllm_w4a8.kernels.weights import InputMap

EXPERTS, HIDDEN, WIDTH = (6, 1040, 528) if k.ON_GPU else (2, 96, 48)
TOKENS = (1, 333) if k.ON_GPU else (3,)
TOLERANCES = {k.INT8: 0.015, k.FP8: 0.07}

ACTIVATIONS = {
    "clamped": Activation(limit=1.0),
    "oai": Activation(alpha=1.702, beta=1.0, limit=1.0),
    "step": Activation(limit=0.5, clamps_result=True),
    "situ": Activation("situ", gate_cap=0.7, up_cap=1.5),
    "gelu": Activation("gelu"),
    "gelu_tanh": Activation("gelu_tanh"),
    "relu2-alone": Activation("relu2", gated=False),
}


def random(*shape):
    return torch.randn(shape, device=k.DEVICE)


def factors(rows, width):
    return 2 ** random(rows, width).clamp(-1, 1)


def order(rows):
    """With 32 columns of padding scattered among the others."""
    return (random(rows, HIDDEN + 32).argsort(-1) - 32).clamp(min=-1).int()


def check(
    backend, dtype, epilogue=None, inputs=None, static=False, adapter=None, activation=k.SILU, **arguments
):
    """The output and the scratch start as NaN, and one choice names no expert."""
    columns = HIDDEN if inputs is None or inputs.perm is None else inputs.perm.shape[1]
    rows = WIDTH * (1 + activation.gated)
    gate_up, down = k.random_weight(EXPERTS, rows, columns), k.random_weight(EXPERTS, HIDDEN, WIDTH)
    pairs = [
        (k.prepare(gate_up, dtype, b, activation.gated and not epilogue), k.prepare(down, dtype, b))
        for b in (backend, "reference")
    ]
    scales = factors(1, EXPERTS + 1)[0] * 12 / Element.of(dtype).largest
    arguments |= dict(input_scale=scales[:1], down_input_scale=scales[1:]) if static else {}
    arguments |= dict(activation=activation)
    for tokens in TOKENS:
        x, chosen = (
            random(tokens, HIDDEN).to(k.MODEL),
            reference.top_k(RouterLogits(random(tokens, EXPERTS), 2, True)),
        )
        chosen.ids[0, 1] = -1
        outputs, epilogue = [], replace(epilogue, adapter=adapter(2 * tokens)) if adapter else epilogue
        for pair in pairs:
            scratch, out = (
                k.nan_scratch(tokens, 2, pair, gathers=inputs is not None and inputs.gathers),
                x * torch.nan,
            )
            ops.moe(
                k.moe_call(
                    x, pair, chosen, out, scratch=scratch, input_map=inputs, epilogue=epilogue, **arguments
                )
            )
            outputs.append(out)
        assert k.worst_row_error(*outputs) < TOLERANCES[dtype]


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_to_the_precision_of_float32(name):
    """A row of equal values keeps that precision in its scale. GELU's two forms differ by up to 5e-4."""
    activation, gates = ACTIVATIONS[name], torch.tensor([-2.7, -0.4, 0.8, 2.7], device=k.DEVICE)
    x = torch.stack((gates, gates.flip(0) / 2)[: 1 + activation.gated], 1).repeat_interleave(16, 1)
    tiles = torch.tensor([[1, 4, 0, 0], [0, 0, 4, 0]], dtype=torch.int32, device=k.DEVICE)
    rows, ones = torch.arange(4, dtype=torch.int32, device=k.DEVICE), torch.ones_like(gates)
    sorted_tokens = SortedTokens(
        experts=1,
        tile_m=4,
        tiles=tiles,
        positions=rows,
        sources=rows,
        row_weights=ones,
        top_k=TopK(rows, ones),
        block_counts=rows.short(),
    )
    q, scales = x.new_empty((4, 16), dtype=k.INT8), torch.empty_like(gates)
    call = k.moe_call(
        x, (None, None), TopK(rows[:, None], ones[:, None]), x, activation=activation, epilogue=Epilogue()
    )
    run_epilogue(x, call, sorted_tokens, q=q, scales=scales)
    torch.testing.assert_close(q * scales[:, None], reference.activate(x, activation), rtol=1e-5, atol=2e-5)


@k.each_backend
@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.parametrize("epilogue", [None, Epilogue()], ids=["fused", "apart"])
def test_activations(backend, name, epilogue):
    """On Hopper, one token takes the decode kernels."""
    check(backend, k.INT8, epilogue, activation=ACTIVATIONS[name])


@k.each_backend
@k.each_dtype
@pytest.mark.parametrize("name", ["oai", "relu2-alone"])
def test_a_fused_activation_with_its_bias_and_a_static_scale(backend, dtype, name):
    activation = ACTIVATIONS[name]
    bias = k.random(EXPERTS, WIDTH * (1 + activation.gated))
    check(backend, dtype, static=True, activation=activation, gate_up_bias=bias)


@k.each_backend
@k.each_dtype
@pytest.mark.parametrize(("static", "weight_on_input"), [(False, True), (True, False)])
def test_biases_and_the_down_projections_factors(backend, dtype, static, weight_on_input):
    biases = dict(gate_up_bias=k.random(EXPERTS, 2 * WIDTH), down_bias=k.random(EXPERTS, HIDDEN))
    epilogue = Epilogue(down_pre_quant_scale=factors(EXPERTS, WIDTH), weight_on_input=weight_on_input)
    check(backend, dtype, epilogue, static=static, **biases)
    with pytest.raises(ValueError, match="needs an epilogue"):
        check(backend, dtype, static=True, **biases)


@k.each_backend
@pytest.mark.parametrize(("name", "reordered"), [("clamped", False), ("gelu", True), ("relu2-alone", True)])
def test_an_adapter_corrects_both_gemms(backend, name, reordered):
    width, activation = WIDTH - 16 * reordered, ACTIVATIONS[name]
    columns = (random(EXPERTS, WIDTH).argsort(-1) - 16).clamp(min=-1).int() if reordered else None
    matrix = random(width, HIDDEN) / width**0.5

    def adapter(slots):
        gate_up = random(slots, width * (1 + activation.gated)).to(k.MODEL)
        return Adapter(gate_up, lambda x: (x.float() @ matrix).to(k.MODEL), columns)

    epilogue = Epilogue(down_pre_quant_scale=factors(EXPERTS, WIDTH))
    check(
        backend, k.INT8, epilogue, adapter=adapter, activation=activation, down_bias=k.random(EXPERTS, HIDDEN)
    )


@k.each_backend
@k.each_dtype
@pytest.mark.parametrize("kind", ["shared-factors", "factors", "order", "both"])
def test_each_expert_gets_its_own_input(backend, dtype, kind):
    inputs = {
        "shared-factors": InputMap(None, factors(1, HIDDEN)),
        "factors": InputMap(None, factors(EXPERTS, HIDDEN)),
        "order": InputMap(order(EXPERTS)),
        "both": InputMap(order(EXPERTS), factors(EXPERTS, HIDDEN + 32)),
    }[kind]
    check(
        backend,
        dtype,
        Epilogue() if kind == "both" else None,
        inputs,
        kind == "factors",
    )


@k.each_dtype
@pytest.mark.parametrize("static", [False, True])
def test_a_linear_layers_input_is_gathered_as_it_is_quantized(dtype, static):
    x, inputs = random(2, 3, HIDDEN).to(k.MODEL), InputMap(order(1), factors(1, HIDDEN + 32))
    static_scale = factors(1, 1)[0] / 50 if static else None
    (q, scale), (wanted, wanted_scale) = (
        ops.quantize(x, dtype, static_scale, reference=r, input_map=inputs) for r in (False, True)
    )
    assert torch.equal(q.float(), wanted.float()) and torch.equal(scale, wanted_scale)


@k.each_dtype
def test_the_norm_scales_what_it_quantizes_but_not_what_the_router_sees(dtype):
    x, weight, vector = random(5, HIDDEN).to(k.MODEL), random(HIDDEN).to(k.MODEL), factors(1, HIDDEN)
    q, scale, normed, _ = ops.rms_norm_quant(x, None, weight, 1e-6, False, dtype, pre_quant_scale=vector)
    assert torch.equal(normed, ops.rms_norm_quant(x, None, weight, 1e-6, False, dtype)[2])
    wanted, wanted_scale = reference.quantize(normed.float() * vector, dtype)
    assert torch.equal(q.float(), wanted.float()) and torch.equal(scale, wanted_scale)


@k.each_backend
def test_a_squared_relu_of_negative_values_is_exactly_zero(backend):
    pair = [
        k.prepare(k.random_weight(EXPERTS, *s), k.INT8, backend) for s in ((WIDTH, HIDDEN), (HIDDEN, WIDTH))
    ]
    x, ids = random(2, HIDDEN).to(k.MODEL), torch.zeros(2, 1, dtype=torch.int32, device=k.DEVICE)
    bias, out = k.random(EXPERTS, WIDTH) - 100, x * torch.nan
    ops.moe(k.moe_call(x, pair, TopK(ids, ids + 1.0), out, activation=k.RELU2, gate_up_bias=bias))
    assert not out.any()
