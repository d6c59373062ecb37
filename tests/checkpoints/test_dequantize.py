"""The schemes that otherwise stay with vLLM, as the floats that they stand for."""

import pytest
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme, preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import fake_quantize

from tests.support import formats
from tests.support.float_formats import Fp8
from tests.support.formats import GPTQ
from vllm_w4a8.checkpoints.checkpoint import Checkpoint
from vllm_w4a8.checkpoints.dequantize import dequantize
from vllm_w4a8.checkpoints.headers import Header

MODULE = "model.layers.0.mlp.gate"
WEIGHT = torch.randn(96, 256, generator=formats.seeded("weight"))
FP8 = torch.float8_e4m3fn


def widened(config, tensors, module=MODULE):
    headers = {f"{module}.{leaf}": Header(t.dtype, tuple(t.shape)) for leaf, t in tensors.items()}
    return dequantize(Checkpoint(config, headers), module, tensors, torch.float32)


def scales_of(*shape):
    return torch.rand(shape, generator=formats.seeded("scales")) / 50 + 0.02


@pytest.mark.parametrize("bits", [2, 3, 8])
@pytest.mark.parametrize(
    ("fields", "write", "rounding"),
    [
        ({}, formats.gptq, {}),
        ({}, formats.gptq_v2, {}),
        (dict(sym=False, desc_act=True), formats.gptq, dict(symmetric=False, order=str)),
        (dict(sym=False, format="gptq_v2", group_size=-1), formats.gptq_v2, dict(symmetric=False, size=256)),
        (dict(sym=False, meta=dict(quantizer=["gptqmodel:7.7"])), formats.gptqmodel, dict(symmetric=False)),
        (dict(quant_method="auto-round"), formats.gptq, dict(signed=True)),
    ],
    ids=["symmetric", "mislabelled", "act-order", "per-channel", "gptqmodel", "auto-round"],
)
def test_gptq_at_any_width(bits, fields, write, rounding):
    rounded = formats.round_weight(MODULE, WEIGHT, bits=bits, **rounding)
    assert torch.equal(widened(GPTQ | fields | dict(bits=bits), write(rounded)), rounded.floats())


def compressed(form, scheme, **tensors):
    """By the library's own compressor."""
    stored = BaseCompressor.get_value_from_registry(form).compress(dict(weight=WEIGHT, **tensors), scheme)
    groups = dict(group_0=scheme.model_dump(mode="json"))
    return dict(quant_method="compressed-tensors", format=form, config_groups=groups), stored


@pytest.mark.parametrize(
    ("form", "arguments", "grid"),
    [
        ("pack-quantized", dict(group_size=128), (96, 2)),
        ("pack-quantized", dict(group_size=32, symmetric=False), (96, 8)),
        ("pack-quantized", dict(num_bits=3, strategy="channel", symmetric=False), (96, 1)),
        ("int-quantized", dict(strategy="channel", symmetric=False), (96, 1)),
        ("int-quantized", dict(strategy="tensor"), (1,)),
        ("float-quantized", dict(type="float", strategy="tensor"), (1,)),
        ("float-quantized", dict(type="float", strategy="channel"), (96, 1)),
        ("float-quantized", dict(type="float", strategy="block", block_structure=[64, 128]), (2, 2)),
    ],
)
def test_compressed_tensors_integers_and_fp8(form, arguments, grid):
    weights, scales = QuantizationArgs(**arguments), scales_of(*grid)
    zeros = torch.randint(-2, 3, grid, generator=formats.seeded("zeros")).char() * (not weights.symmetric)
    scheme = QuantizationScheme(targets=["Linear"], weights=weights)
    config, stored = compressed(form, scheme, weight_scale=scales, weight_zero_point=zeros)
    torch.testing.assert_close(widened(config, stored), fake_quantize(WEIGHT, scales, zeros, weights))


def test_fp4():
    scheme, factor = preset_name_to_scheme("NVFP4A16", ["Linear"]), torch.tensor([64.0])
    scales = (scales_of(96, 16) * 1000).to(FP8).float()
    config, stored = compressed(
        "nvfp4-pack-quantized", scheme, weight_scale=scales, weight_global_scale=factor
    )
    expected = fake_quantize(WEIGHT, scales, None, scheme.weights, global_scale=factor)
    torch.testing.assert_close(widened(config, stored), expected)
    modelopt = dict(weight=stored["weight_packed"], weight_scale=scales.to(FP8), weight_scale_2=1 / factor[0])
    torch.testing.assert_close(widened(dict(quant_algo="W4A16_NVFP4"), modelopt), expected)

    scheme, scales = preset_name_to_scheme("MXFP4A16", ["Linear"]), 2 ** (scales_of(96, 8) * -50).round()
    config, stored = compressed("mxfp4-pack-quantized", scheme, weight_scale=scales)
    torch.testing.assert_close(widened(config, stored), fake_quantize(WEIGHT, scales, None, scheme.weights))


@pytest.mark.parametrize(
    ("config", "leaf", "grid"),
    [
        (dict(quant_method="fp8"), "weight_scale", ()),
        (dict(quant_method="fp8"), "qscale_weight", (1,)),
        (dict(quant_method="fp8"), "weight_scale", (96,)),
        (dict(quant_method="fp8", weight_block_size=[48, 128]), "weight_scale_inv", (2, 2)),
        (dict(quant_algo="FP8"), "weight_scale", ()),
    ],
)
def test_fp8(config, leaf, grid):
    values, scales = WEIGHT.to(FP8), scales_of(*grid)
    blocks = scales.reshape(len(scales) if grid else 1, -1)
    expected = values.float() * torch.kron(blocks, torch.ones(96 // len(blocks), 256 // blocks.shape[1]))
    tensors = {"weight": values, leaf: scales, "input_scale": torch.ones(1)}
    assert torch.equal(widened(config, tensors), expected)


def test_experts_that_share_their_tensors():
    values, scales = WEIGHT.view(2, 48, 256).to(FP8), scales_of(2)
    tensors = dict(weight=values, weight_scale=scales)
    weight = widened(dict(quant_method="fp8"), tensors, "model.layers.0.mlp.experts.down_proj")
    assert torch.equal(weight, values.float() * scales[:, None, None])


def widened_stack(stack, block, stored):
    """`stored` has the tensors of both stacks."""
    config, layer = dict(quant_method="fp8", weight_block_size=block), "model.layers.0.mlp.experts"
    headers = {
        f"{layer}.{name}.{leaf}": Header(tensor.dtype, tuple(tensor.shape))
        for name, tensors in stored.items()
        for leaf, tensor in tensors.items()
    }
    return dequantize(Checkpoint(config, headers), f"{layer}.{stack}", stored[stack], torch.float32)


def stacks(block, k_first, lay_out):
    """Three experts, each projection rounded alone, and their floats. `gate_up_proj` is square."""
    stored, floats = {}, {}
    for name, shape in dict(gate_up_proj=(3, 2, 48, 96), down_proj=(3, 1, 96, 48)).items():
        weights = torch.randn(shape, generator=formats.seeded(name))
        rounded = [[Fp8.nearest(weight, block) for weight in expert] for expert in weights]
        values, scales, meant = (
            torch.stack([torch.cat([part(r) for r in expert]) for expert in rounded])
            for part in (lambda r: r.values, lambda r: r.scales, Fp8.floats)
        )
        stored[name] = dict(weight=values.mT if k_first else values, weight_scale=lay_out(scales))
        floats[name] = meant.mT if k_first else meant
    return stored, floats


@pytest.mark.parametrize(
    ("block", "k_first", "lay_out"),
    [
        pytest.param((96, 96), False, lambda s: s, id="tensor [E, 2, 1]"),
        pytest.param((96, 96), False, lambda s: s[..., 0], id="tensor [E, 2]"),
        pytest.param((96, 96), True, lambda s: s[..., 0], id="K first, tensor [E, 2]"),
        pytest.param((1, 96), True, lambda s: s.mT, id="K first, channel [E, 1, N]"),
        pytest.param((1, 96), True, lambda s: s, id="K first, channel [E, N, 1]"),
        pytest.param((1, 96), True, lambda s: s[..., 0], id="K first, channel [E, N]"),
        pytest.param((16, 48), True, lambda s: s.mT, id="K first, blocks"),
        pytest.param((32, 32), False, lambda s: s, id="gate ends in half a block"),
        pytest.param((28, 32), False, lambda s: s, id="as many blocks as the whole would have"),
    ],
)
def test_the_layouts_of_stacked_fp8_scales(block, k_first, lay_out):
    stored, floats = stacks(block, k_first, lay_out)
    for stack, expected in floats.items():
        assert torch.equal(widened_stack(stack, list(block) if block[1] < 96 else None, stored), expected)


@pytest.mark.parametrize(
    ("block", "message"),
    [(None, r"\[1, 96\] .* outputs first.* each matrix"), ([16, 48], r"\[2, 6\] .* each 16 x 48 weights")],
)
def test_scales_that_lie_across_their_weights_are_not_called_damage(block, message):
    stored, _ = stacks(block or (1, 96), False, lambda s: s.mT)
    with pytest.raises(ValueError, match=f"gate_up_proj: .*unknown layout.*{message}(?!.*Download)"):
        widened_stack("gate_up_proj", block, stored)


def test_one_experts_gate_and_up_may_share_a_tensor_and_not_a_scale():
    values, scales = WEIGHT.to(FP8), scales_of(2)
    tensors = dict(weight=values, weight_scale=scales)
    weight = widened(dict(quant_method="fp8"), tensors, "model.layers.0.mlp.experts.0.gate_up_proj")
    assert torch.equal(weight, values.float() * scales.repeat_interleave(48)[:, None])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(weight_scale=scales_of(96, 2)), r"expected floats \[96, 1\] for weight_scale.* Download"),
        (dict(weight_scale=torch.tensor(torch.inf)), "NaN or infinity. Download"),
        (dict(weight=WEIGHT.to(torch.int8)), "expected torch.float8_e4m3fn"),
        (
            dict(pre_quant_scale=torch.ones(256)),
            "pre_quant_scale is no part of the declared format(?!.*Down)",
        ),
    ],
)
def test_tensors_that_do_not_fit_the_scheme_are_named(changes, message):
    with pytest.raises(ValueError, match=f"cannot load {MODULE}: .*{message}"):
        widened(dict(quant_method="fp8"), dict(weight=WEIGHT.to(FP8), weight_scale=scales_of()) | changes)
