"""LoRA in the real engine, against a float model into which the adapter is merged."""

import json
import re

import pytest
import torch
from safetensors.torch import save_file
from vllm import SamplingParams
from vllm.lora.request import LoRARequest

from tests.conftest import ON_GPU
from tests.support.compressed import (
    INT8_STATIC,
    quantization_config,
    read_tensors,
    write_checkpoint,
    write_compressed,
)
from tests.support.engine import logprob_table
from tests.support.formats import FORMATS
from tests.support.models import load_reference, random_tokens, reference_logprobs, write_model
from tests.support.plugin import distance, load_model, model_of, plugin_log, w4a8_engine
from vllm_w4a8.checkpoints.unquantized import round_trip
from vllm_w4a8.report import report

TOKENS, RANK = random_tokens(40), 8
TARGETS = {
    "attention": r"self_attn\.._proj$",
    "mlp": r"mlp\.[a-z]+_proj$",
    "gate-and-up": r"experts\.\d+\.(gate|up)_proj$",
    "down": r"experts\.\d+\.down_proj$",
    "all": r"_proj$",
    "zero": "^$",
}
ENGINE = dict(enable_lora=True, max_loras=len(TARGETS), max_lora_rank=RANK)
if ON_GPU:
    ENGINE |= dict(dtype="bfloat16", compilation_config=dict(mode=3, cudagraph_capture_sizes=[1, 8]))


def write_adapter(twin, directory, targets):
    """An adapter for every projection, which is zero outside `targets`. Returns the merged float model."""
    floats, tensors, generator = read_tensors(twin), {}, torch.Generator().manual_seed(1)
    for key, weight in floats.items():
        if (name := key.removesuffix(".weight")).endswith("_proj"):
            a = torch.randn(RANK, weight.shape[1], generator=generator) / weight.shape[1] ** 0.5
            b = torch.randn(len(weight), RANK, generator=generator) * 0.3 * bool(re.search(targets, name))
            tensors |= {f"base_model.model.{name}.lora_{k}.weight": v for k, v in dict(A=a, B=b).items()}
            floats[key] = weight + b @ a
    directory.mkdir()
    save_file(tensors, directory / "adapter_model.safetensors")
    modules = sorted({key.split(".")[-3] for key in tensors})
    (directory / "adapter_config.json").write_text(
        json.dumps(dict(r=RANK, lora_alpha=RANK, target_modules=modules))
    )
    config = json.loads((twin / "config.json").read_text())
    return load_reference(write_checkpoint(directory.with_suffix(".merged"), config, floats))


def rounded(source, folder):
    """The float model with the weights that the loader makes of it."""
    tensors = read_tensors(source)
    for key in filter(re.compile(r"_proj\.weight$").search, tensors):
        tensors[key] = round_trip(tensors[key], 4 if ".experts." in key else 8)
    return write_checkpoint(folder / "twin", json.loads((source / "config.json").read_text()), tensors)


def serve(llm, requests):
    """Each request's tokens and their distributions: the prompt's, then those of eight decode steps."""
    params = SamplingParams(
        max_tokens=9, temperature=0, prompt_logprobs=-1, logprobs=-1, ignore_eos=True, detokenize=False
    )
    prompts = [{"prompt_token_ids": TOKENS}] * len(requests)
    for output in llm.generate(prompts, params, lora_request=requests, use_tqdm=False):
        (answer,) = output.outputs
        yield TOKENS + list(answer.token_ids), logprob_table([*output.prompt_logprobs[1:], *answer.logprobs])


@pytest.mark.parametrize(
    ("name", "tolerance"),
    [
        ("compressed-act-order", 0.05),
        ("modelopt", 0.09),
        pytest.param("float", 0.05, marks=pytest.mark.cpu_mode),
        pytest.param("gptq", 0.05, marks=pytest.mark.gpu),
    ],
)
def test_each_request_gets_its_adapter_and_a_zero_one_changes_nothing(tmp_path, name, tolerance):
    source = write_model(tmp_path / "float", "qwen3_moe", num_experts=4, mlp_only_layers=[1])
    model, twin = (
        (source, rounded(source, tmp_path)) if name == "float" else FORMATS[name].write(source, tmp_path)
    )
    merged = {key: write_adapter(twin, tmp_path / key, targets) for key, targets in TARGETS.items()}
    requests = {key: LoRARequest(key, i, str(tmp_path / key)) for i, key in enumerate(TARGETS, 1)}
    with plugin_log() as log, w4a8_engine(model, **ENGINE) as llm:
        together = list(serve(llm, [*requests.values(), None]))
        ((_, zero),), ((_, none),) = serve(llm, [requests["zero"]]), serve(llm, [None])
        (runs,) = report(model_of(llm)).layers["routed experts"]
    assert "LoRA and vLLM's top-k" in runs
    assert ("smoothed" in log.getvalue()) == (name == "modelopt")
    assert torch.equal(zero, none)
    for key, (tokens, logprobs) in zip([*TARGETS, "zero"], together, strict=True):
        expected, base = (reference_logprobs(merged[k], tokens) for k in (key, "zero"))
        assert distance(logprobs, expected) < tolerance, key
        assert distance(logprobs[-8:], expected[-8:]) < 1.5 * tolerance, key
        assert key == "zero" or distance(base, expected) > 1.5 * tolerance


@pytest.mark.cpu_mode
def test_lora_on_a_smoothed_checkpoint_starts_with_a_warning(tmp_path):
    source = write_model(tmp_path / "float", "qwen3", num_hidden_layers=1)
    static = write_compressed(source, tmp_path / "static", quantization_config(inputs=INT8_STATIC))
    awq, _ = FORMATS["awq"].write(source, tmp_path / "awq")
    for model, options, sign in (static, {"activations": "fp8"}, "static INT8 input"), (awq, {}, "AWQ"):
        with plugin_log() as log:
            load_model(model, options, enable_lora=True)
        assert re.search(f"has {sign} .* adapter trained on the original model gives WRONG", log.getvalue())
