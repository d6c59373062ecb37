"""Float checkpoints: the rounding, the defaults, and the engine against a float model of the same weights."""

import re

import pytest
import torch

from tests.support.engine import prompt_logprobs
from tests.support.kernels import round_trip
from tests.support.models import load_reference, random_tokens, reference_logprobs, write_model
from tests.support.plugin import distance, load_model, w4a8_engine
from vllm_w4a8.kernels.weights.rtn import quantize_int4
from vllm_w4a8.report import report


def weights(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def test_the_search_beats_scaling_by_the_largest_value():
    weight = weights(64, 4, 128)
    scales = weight.abs().amax(-1, keepdim=True) / 7.5
    plain = ((weight / scales).round().clamp(-8, 7) * scales - weight).square().sum()
    searched = (round_trip(weight.flatten(1)) - weight.flatten(1)).square().sum()
    assert searched < 0.85 * plain


def test_a_partial_last_group_is_rounded_on_its_own():
    weight = weights(3, 16, 576)
    rounded = quantize_int4(weight, 128)
    assert rounded.scales.shape == (3, 16, 5)
    torch.testing.assert_close(rounded.dequantize()[..., 512:], round_trip(weight[..., 512:], group_size=64))


@pytest.mark.parametrize(("bits", "activations"), [(4, "int8"), (8, "int8"), (8, "fp8")])
def test_zeros_stay_zeros(bits, activations):
    weight = weights(8, 256) * (torch.arange(8) % 2)[:, None]
    rounded = round_trip(weight, bits, activations=activations)
    assert not rounded[::2].any()
    assert (rounded - weight).norm() < (0.12 if bits == 4 else 0.03) * weight.norm()


@pytest.mark.cpu_mode
@pytest.mark.parametrize(
    ("architecture", "options", "expected"),
    [
        ("qwen3", {}, {"MLP": "INT4 (groups of 64) x INT8", "attention": "INT8 (per channel) x INT8"}),
        (
            "mixtral",
            {"activations": "fp8", "group_size": 32},
            {
                "routed experts": "INT4 (groups of 32) x FP8",
                "attention": "FP8 (per",
                "routers": "unquantized",
            },
        ),
        ("qwen3", {"attention_bits": 4}, {"MLP": "INT4", "attention": "INT4 (groups of 64) x INT8"}),
    ],
)
def test_what_each_kind_of_layer_runs(tmp_path, architecture, options, expected):
    layers = report(load_model(write_model(tmp_path, architecture), options)).layers
    assert layers.keys() == expected.keys()
    for kind, start in expected.items():
        (runs,) = layers[kind]
        assert runs.startswith(start)


@pytest.mark.cpu_mode
@pytest.mark.parametrize(
    ("architecture", "activations", "overrides"),
    [
        ("llama", "int8", dict(hidden_size=192, head_dim=64, intermediate_size=320, attention_bias=True)),
        ("granitemoe", "int8", {}),
        ("qwen3_moe", "fp8", dict(moe_intermediate_size=192)),
    ],
)
def test_the_engine_serves_the_rounded_weights(tmp_path, architecture, activations, overrides):
    model, tokens = write_model(tmp_path, architecture, **overrides), random_tokens(48)
    with w4a8_engine(model, {"activations": activations}) as llm:
        logprobs = prompt_logprobs(llm, tokens)
    twin = load_reference(model)
    unrounded = reference_logprobs(twin, tokens)
    for name, weight in twin.model.layers.named_parameters():
        if weight.ndim > 1 and "router" not in name and ".gate." not in name:
            weight.data = round_trip(weight.data, 8 if "self_attn" in name else 4, activations=activations)
    gap = distance(logprobs, reference_logprobs(twin, tokens))
    assert gap < (0.02 if activations == "int8" else 0.04)
    assert gap < distance(logprobs, unrounded)


@pytest.mark.cpu_mode
@pytest.mark.parametrize("architecture", ["gpt2", "gpt_neox", "falcon", "phi", "starcoder2"])
def test_older_decoders_are_quantized_too(tmp_path, architecture):
    model, tokens = write_model(tmp_path, architecture, num_key_value_heads=4), random_tokens(48)
    with w4a8_engine(model) as llm:
        logprobs, (summary,) = prompt_logprobs(llm, tokens), llm.apply_model(report)
    runs = {kind: [(runs[:4], count) for runs, count in row.items()] for kind, row in summary.layers.items()}
    assert runs == {"MLP": [("INT4", 4)], "attention": [("INT8", 4)]}
    twin = load_reference(model)
    for name, weight in twin.named_parameters():
        if weight.ndim == 2 and re.search(r"\.\d\.", name):
            matrix = weight.data.T if architecture == "gpt2" else weight.data
            matrix.copy_(round_trip(matrix.contiguous(), 4 if "mlp" in name else 8))
    assert distance(logprobs, reference_logprobs(twin, tokens)) < 0.02
