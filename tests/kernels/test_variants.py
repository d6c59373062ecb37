"""Activations, biases and input maps: the kernels against their references."""

from dataclasses import replace

import pytest
import torch

from tests.support import kernels as k
from vllm_w4a8.kernels import ops, reference
from vllm_w4a8.kernels.routing import Chosen, Logits
from vllm_w4a8.kernels.variants import Activation, Adapter, InputMap, Variant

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


def check(backend, dtype, variant=None, inputs=None, static=False, adapter=None):
    """The output and the scratch start as NaN, and one choice names no expert."""
    columns = HIDDEN if inputs is None or inputs.order is None else inputs.order.shape[1]
    rows = WIDTH * (2 if variant is None or variant.activation.gated else 1)
    gate_up, down = k.random_weight(EXPERTS, rows, columns), k.random_weight(EXPERTS, HIDDEN, WIDTH)
    pairs = [
        (k.prepare(gate_up, dtype, b, variant is None), k.prepare(down, dtype, b))
        for b in (backend, "reference")
    ]
    scales = factors(1, EXPERTS + 1)[0] * 12 / reference.LARGEST[dtype]
    arguments = dict(input_scale=scales[:1], down_input_scale=scales[1:]) if static else {}
    for tokens in TOKENS:
        x, chosen = (
            random(tokens, HIDDEN).to(k.MODEL),
            reference.choose(Logits(random(tokens, EXPERTS), 2, True)),
        )
        chosen.ids[0, 1] = -1
        outputs, variant = [], replace(variant, adapter=adapter(2 * tokens)) if adapter else variant
        for pair in pairs:
            size = ops.moe_scratch_bytes(tokens, 2, *pair, k.MODEL, inputs is not None and inputs.gathers)
            scratch, out = torch.full((size,), 255, dtype=torch.uint8, device=k.DEVICE), x * torch.nan
            ops.moe(x, None, *pair, chosen, out, scratch=scratch, inputs=inputs, variant=variant, **arguments)
            outputs.append(out)
        assert k.worst_row_error(*outputs) < TOLERANCES[dtype]


@k.each_backend
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(backend, name):
    check(backend, k.INT8, Variant(ACTIVATIONS[name]))


@k.each_backend
@k.each_dtype
@pytest.mark.parametrize(("static", "weight_on_input"), [(False, True), (True, False)])
def test_biases_and_the_down_projections_factors(backend, dtype, static, weight_on_input):
    biases = random(EXPERTS, 2 * WIDTH).to(k.MODEL), random(EXPERTS, HIDDEN).to(k.MODEL)
    check(
        backend,
        dtype,
        Variant(Activation(), *biases, factors(EXPERTS, WIDTH), weight_on_input),
        static=static,
    )


@k.each_backend
@pytest.mark.parametrize(("name", "reordered"), [("clamped", False), ("gelu", True), ("relu2-alone", True)])
def test_an_adapter_corrects_both_products(backend, name, reordered):
    width, activation = WIDTH - 16 * reordered, ACTIVATIONS[name]
    columns = (random(EXPERTS, WIDTH).argsort(-1) - 16).clamp(min=-1).int() if reordered else None
    matrix = random(width, HIDDEN) / width**0.5

    def adapter(slots):
        gate_up = random(slots, width * (1 + activation.gated)).to(k.MODEL)
        return Adapter(gate_up, lambda x: (x.float() @ matrix).to(k.MODEL), columns)

    variant = Variant(activation, None, random(EXPERTS, HIDDEN).to(k.MODEL), factors(EXPERTS, WIDTH))
    check(backend, k.INT8, variant, adapter=adapter)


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
    check(backend, dtype, Variant(ACTIVATIONS["oai"]) if kind == "both" else None, inputs, kind == "factors")


@k.each_dtype
@pytest.mark.parametrize("static", [False, True])
def test_a_linear_layers_input_is_gathered_as_it_is_quantized(dtype, static):
    x, inputs = random(2, 3, HIDDEN).to(k.MODEL), InputMap(order(1), factors(1, HIDDEN + 32))
    static_scale = factors(1, 1)[0] / 50 if static else None
    (q, scale), (wanted, wanted_scale) = (
        ops.quantize(x, dtype, static_scale, r, inputs) for r in (False, True)
    )
    assert torch.equal(q.float(), wanted.float()) and torch.equal(scale, wanted_scale)


@k.each_dtype
def test_the_norm_scales_what_it_quantizes_but_not_what_the_router_sees(dtype):
    x, weight, vector = random(5, HIDDEN).to(k.MODEL), random(HIDDEN).to(k.MODEL), factors(1, HIDDEN)
    q, scale, normed, _ = ops.rms_norm_quant(x, None, weight, 1e-6, False, dtype, factors=vector)
    assert torch.equal(normed, ops.rms_norm_quant(x, None, weight, 1e-6, False, dtype)[2])
    wanted, wanted_scale = reference.quantize(normed.float() * vector, dtype)
    assert torch.equal(q.float(), wanted.float()) and torch.equal(scale, wanted_scale)


@k.each_backend
def test_a_squared_relu_of_negative_values_is_exactly_zero(backend):
    pair = [
        k.prepare(k.random_weight(EXPERTS, *s), k.INT8, backend) for s in ((WIDTH, HIDDEN), (HIDDEN, WIDTH))
    ]
    x, ids = random(2, HIDDEN).to(k.MODEL), torch.zeros(2, 1, dtype=torch.int32, device=k.DEVICE)
    variant, out = Variant(ACTIVATIONS["relu2-alone"], random(EXPERTS, WIDTH) - 100), x * torch.nan
    ops.moe(x, None, *pair, Chosen(ids, ids + 1.0), out, variant=variant)
    assert not out.any()
