"""Layers in schemes that are not ours keep vLLM's own methods, and are hoisted where their key allows."""

import json

import pytest
import torch

from tests.support.compressed import FP8_STATIC, compress, quantization_config, read_tensors, write_checkpoint
from tests.support.engine import engine, prompt_logprobs
from tests.support.formats import FORMATS, GPTQ
from tests.support.models import load_reference, random_tokens, reference_logprobs, write_model
from tests.support.plugin import (
    counted_quantizations,
    distance,
    load_model,
    model_of,
    w4a8_engine,
)
from vllm_w4a8.checkpoints.formats import format_of
from vllm_w4a8.checkpoints.headers import Header
from vllm_w4a8.layers.select import stock_config
from vllm_w4a8.report import report

TOKENS = random_tokens(48)
FP8_GROUP = dict(
    targets=["re:.*self_attn.*"], weights=FP8_STATIC, input_activations=FP8_STATIC, format="float-quantized"
)
STATIC_FP8 = {
    "fp8": dict(quant_method="fp8", activation_scheme="static", ignored_layers=["lm_head"]),
    "compressed-tensors": quantization_config()
    | dict(format="float-quantized", config_groups={"all": FP8_GROUP | dict(targets=["Linear"])}),
}


def write_fp8(source, directory, config, int4=None):
    """Projections as static per-tensor FP8, but for the MLPs if there is an `int4` config. Also the twin."""
    stored, floats = {}, {key: tensor.float() for key, tensor in read_tensors(source).items()}
    for key, tensor in floats.items():
        name = key.removesuffix(".weight")
        if not name.endswith("_proj"):
            stored[key] = tensor.bfloat16()
        elif int4 and "mlp" in name:
            tensors, floats[key] = compress(name, tensor, int4)
            stored |= tensors
        else:
            scale = torch.tensor([0.5 / 448])  # one for all, or vLLM would round fused parts again
            stored[key] = (tensor / scale).to(torch.float8_e4m3fn)
            stored |= {f"{name}.weight_scale": scale, f"{name}.input_scale": torch.tensor([8 / 448])}
            floats[key] = stored[key].float() * scale
    fields = json.loads((source / "config.json").read_text())
    twin = write_checkpoint(
        directory / "twin", fields, {key: tensor.contiguous() for key, tensor in floats.items()}
    )
    return write_checkpoint(directory / "model", fields | {"quantization_config": config}, stored), twin


def run(model, options=None, **arguments):
    with w4a8_engine(model, options, dtype="bfloat16", **arguments) as llm:
        with counted_quantizations() as counts:
            logprobs = prompt_logprobs(llm, TOKENS)
        return logprobs, counts, report(model_of(llm))


@pytest.mark.cpu_mode
@pytest.mark.parametrize("method", STATIC_FP8)
def test_a_static_fp8_llama_quantizes_in_its_norms(tmp_path, method):
    model, twin = write_fp8(write_model(tmp_path / "float", "llama"), tmp_path, STATIC_FP8[method])
    logprobs, counts, summary = run(model)
    assert summary.layers["MLP"] == {f"FP8 x FP8 on vLLM's {method}": 4}
    assert (summary.norms_hoisted, counts["fused"], counts["separate"]) == (4, 4, 0)
    assert distance(logprobs, reference_logprobs(load_reference(twin), TOKENS)) < 0.07
    assert torch.equal(logprobs, run(model, {"hoist": False})[0])


@pytest.mark.cpu_mode
def test_an_option_for_layers_of_ours_is_refused_where_there_are_none(tmp_path):
    model, _ = write_fp8(write_model(tmp_path / "float", "qwen3"), tmp_path, STATIC_FP8["fp8"])
    with pytest.raises(ValueError, match="option 'activations' would do nothing"):
        load_model(model, {"activations": "int8"}, dtype="bfloat16")


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_a_static_fp8_llama_matches_stock_vllm(tmp_path, capsys, compiled):
    """One 16-bit rounding in a norm tips some 8-bit ones, so the yardstick is stock vLLM's own FP8 error."""
    model, twin = write_fp8(
        write_model(tmp_path / "float", "llama"), tmp_path, STATIC_FP8["compressed-tensors"]
    )
    arguments = dict(compilation_config={"mode": 3, "cudagraph_capture_sizes": [48]}) if compiled else {}
    with w4a8_engine(model, dtype="bfloat16", **arguments) as llm:
        ours, summary = prompt_logprobs(llm, TOKENS), report(model_of(llm))
    with engine(model, dtype="bfloat16", **arguments) as llm:
        stock = prompt_logprobs(llm, TOKENS)
    exact = reference_logprobs(load_reference(twin), TOKENS)
    apart, our_error, stock_error = distance(ours, stock), distance(ours, exact), distance(stock, exact)
    with capsys.disabled():
        print(f"\nfrom stock vLLM: {apart:.4f}; from float32: ours {our_error:.4f}, stock {stock_error:.4f}")
    assert summary.norms_hoisted == 4
    assert apart < 1.2 * stock_error and our_error < 1.2 * stock_error


@pytest.mark.cpu_mode
def test_config_groups_may_mix_our_scheme_with_one_of_vllms(tmp_path):
    int4 = quantization_config(group_size=32, targets=["re:.*mlp.*"])
    config = int4 | dict(format="mixed-precision")
    config["config_groups"] = {
        "mlp": int4["config_groups"]["group_0"] | dict(format="pack-quantized"),
        "rest": FP8_GROUP,
    }
    model, twin = write_fp8(
        write_model(tmp_path / "float", "qwen3_moe", num_experts=4), tmp_path, config, int4
    )
    logprobs, _, summary = run(model)
    assert summary.layers["attention"] == {"FP8 x FP8 on vLLM's compressed-tensors": 4}
    assert next(iter(summary.layers["routed experts"])).startswith("INT4 (groups of 32)")
    assert summary.norms_hoisted == 4
    assert distance(logprobs, reference_logprobs(load_reference(twin), TOKENS)) < 0.07


@pytest.mark.parametrize(
    ("config", "stock", "label"),
    [
        (FORMATS["w4afp8"].config, "Fp8Config", "block FP8 x FP8"),
        (GPTQ | dict(dynamic={"+:.*attn.*": dict(bits=8)}), "AutoGPTQConfig", "INT8 x 16 bits"),
        (dict(quant_method="modelopt", quant_algo="FP8"), "ModelOptFp8Config", "FP8 x FP8"),
    ],
)
def test_vllm_accepts_the_configs_of_schemes_that_only_a_gpu_runs(config, stock, label):
    scheme = format_of(config).scheme("model.layers.0.self_attn.o_proj")
    assert (type(stock_config(scheme)).__name__, scheme.describe()) == (
        stock,
        f"{label} on vLLM's {scheme.method}",
    )


@pytest.mark.gpu
def test_w4afp8_with_block_fp8_attention(tmp_path):
    model, twin = FORMATS["w4afp8"].write(write_model(tmp_path / "float", "qwen3_moe"), tmp_path)
    tensors = read_tensors(model)
    for key in [key for key in tensors if key.endswith("_proj.weight") and "self_attn" in key]:
        scales = torch.full([size // 128 for size in tensors[key].shape], 0.5 / 448)
        tensors |= {
            key: (tensors[key].float() / scales[0, 0]).to(torch.float8_e4m3fn),
            f"{key}_scale_inv": scales,
        }
    write_checkpoint(model, json.loads((model / "config.json").read_text()), tensors)
    logprobs, _, summary = run(model)
    assert summary.layers["attention"] == {"block FP8 x FP8 on vLLM's fp8": 4}
    assert distance(logprobs, reference_logprobs(load_reference(twin), TOKENS)) < 0.1


def test_w4afp8_experts_that_stayed_in_fp8_go_to_vllm():
    expert = "model.layers.61.mlp.experts.0.up_proj"
    form = format_of(FORMATS["w4afp8"].config, {f"{expert}.weight": Header(torch.float8_e4m3fn, (128, 128))})
    assert form.scheme(expert).describe() == "block FP8 x FP8 on vLLM's fp8"
    assert form.scheme(expert.replace("61", "60")).describe().startswith("INT4")
