"""LoRA in the real engine, against a float model into which the adapter is merged."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from vllm import SamplingParams
from vllm.lora.lora_weights import LoRALayerWeights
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
from tests.support.kernels import round_trip
from tests.support.models import load_reference, random_tokens, reference_logprobs, write_model
from tests.support.plugin import distance, load_model, model_of, w4a8_engine
from tests.support.quantizer import put, run, tensors_of, text_tokens, with_outliers, write_source
from vllm_w4a8.report import report

TOKENS, RANK = random_tokens(40), 8
SEEN = text_tokens(40, seed=1)  # like those that the quantizer calibrates on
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


def write_adapter(twin, directory, targets, base, size=0.3):
    """An adapter for every projection, which is zero outside `targets`. Returns the merged float model."""
    floats, tensors, generator = read_tensors(twin), {}, torch.Generator().manual_seed(1)
    for key, weight in floats.items():
        if (name := key.removesuffix(".weight")).endswith("_proj"):
            a = torch.randn(RANK, weight.shape[1], generator=generator) / weight.shape[1] ** 0.5
            b = torch.randn(len(weight), RANK, generator=generator) * size * bool(re.search(targets, name))
            tensors |= {f"base_model.model.{name}.lora_{k}.weight": v for k, v in dict(A=a, B=b).items()}
            floats[key] = weight + b @ a
    directory.mkdir()
    save_file(tensors, directory / "adapter_model.safetensors")
    modules = sorted({key.split(".")[-3] for key in tensors})
    (directory / "adapter_config.json").write_text(
        json.dumps(dict(r=RANK, lora_alpha=RANK, target_modules=modules, base_model_name_or_path=base))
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
    merged = {
        key: write_adapter(twin, tmp_path / key, targets, str(model)) for key, targets in TARGETS.items()
    }
    requests = {key: LoRARequest(key, i, str(tmp_path / key)) for i, key in enumerate(TARGETS, 1)}
    with w4a8_engine(model, **ENGINE) as llm:
        together = list(serve(llm, [*requests.values(), None]))
        ((_, zero),), ((_, none),) = serve(llm, [requests["zero"]]), serve(llm, [None])
        (runs,) = report(model_of(llm)).layers["routed experts"]
    assert "LoRA and vLLM's top-k" in runs
    assert torch.equal(zero, none)
    for key, (tokens, logprobs) in zip([*TARGETS, "zero"], together, strict=True):
        expected, base = (reference_logprobs(merged[k], tokens) for k in (key, "zero"))
        assert distance(logprobs, expected) < tolerance, key
        assert distance(logprobs[-8:], expected[-8:]) < 1.5 * tolerance, key
        assert key == "zero" or distance(base, expected) > 1.5 * tolerance


@pytest.fixture(scope="module")
def smoothed(tmp_path_factory):
    """A source model, and the quantizer's smoothed checkpoint of it."""
    folder = tmp_path_factory.mktemp("smoothed")
    source = with_outliers(write_source(folder, "qwen3_moe", num_experts=4, mlp_only_layers=[1]))
    run(source, folder / "w4", static_inputs="int8", layers="all", samples=4)
    return source, folder / "w4"


def factors_of(smoothed, layer, norm):
    before, after = (tensors_of(folder)[f"model.layers.{layer}.{norm}.weight"].float() for folder in smoothed)
    return before / after


def rebased(adapter, directory, base, change=lambda key, tensor: tensor):
    config = json.loads((adapter / "adapter_config.json").read_text()) | {
        "base_model_name_or_path": str(base)
    }
    put(directory, {"adapter_config.json": json.dumps(config).encode()})
    tensors = load_file(adapter / "adapter_model.safetensors")
    save_file({key: change(key, t) for key, t in tensors.items()}, directory / "adapter_model.safetensors")
    return directory


def test_an_adapter_for_the_source_is_corrected_and_one_for_the_checkpoint_is_not(tmp_path, smoothed):
    source, model = smoothed

    def trained_on_the_checkpoint(key, tensor):
        if not (found := re.search(r"layers\.(\d).*\.(gate|up|[qkv])_proj\.lora_A", key)):
            return tensor
        norm = "input_layernorm" if found[2] in "qkv" else "post_attention_layernorm"
        return tensor * factors_of(smoothed, found[1], norm)

    merged = write_adapter(
        source, original := tmp_path / "original", "(gate|up|down|o|v)_proj$", "org/other", 0.03
    )
    twin = rebased(original, tmp_path / "twin", model, trained_on_the_checkpoint)
    mislabelled, unclear = (
        rebased(original, tmp_path / "m", f"{model}/"),
        rebased(original, tmp_path / "u", "a/w4"),
    )
    requests = [
        LoRARequest(p.name, i, str(p)) for i, p in enumerate((original, twin, mislabelled, unclear), 1)
    ]
    with w4a8_engine(model, **ENGINE) as llm:
        corrected, same, wrong = (prompt_table(llm, request) for request in requests[:3])
        with pytest.raises(Exception, match="may be this smoothed checkpoint or its source"):
            llm.llm_engine.add_lora(requests[3])
        record = json.loads((model / "smoothing_factors.json").read_text())
        record["layers"].reverse()
        put(
            other := shutil.copytree(model, tmp_path / "other"),
            {"smoothing_factors.json": json.dumps(record).encode()},
        )
        with pytest.raises(ValueError, match="smoothed otherwise"):
            llm.collective_rpc("reload_weights", kwargs={"weights_path": str(other)})
    expected = reference_logprobs(merged, SEEN)
    assert distance(corrected, same) < 1e-4
    assert distance(corrected, expected) < 0.5 * distance(wrong, expected)


def prompt_table(llm, request):
    params = SamplingParams(max_tokens=1, prompt_logprobs=-1, detokenize=False)
    (output,) = llm.generate({"prompt_token_ids": SEEN}, params, lora_request=request, use_tqdm=False)
    return logprob_table(output.prompt_logprobs[1:])


@pytest.mark.cpu_mode
def test_stacked_experts_routers_and_copies_of_the_checkpoint(tmp_path, smoothed):
    hook = load_model(smoothed[1], enable_lora=True).w4a8_adapter_hook

    def corrected(module, base=None):
        weights = LoRALayerWeights(module, 1, 1, torch.ones(1, 256), torch.ones(256, 1))
        hook("mine", {"base_model_name_or_path": base}, {module: weights})
        return weights.lora_a[0]

    factors, layer = factors_of(smoothed, 0, "post_attention_layernorm"), "language_model.model.layers.0.mlp"
    assert factors.max() > 1
    for module in "experts.base_layer", "experts.w3", "gate", "shared_expert.up_proj":
        assert torch.equal(corrected(f"{layer}.{module}"), factors)
    for module in f"{layer}.experts", "vision_tower.encoder.layers.0.mlp.up_proj", "lm_head":
        assert corrected(module).max() == 1
    assert corrected(f"{layer}.gate", str(shutil.copytree(smoothed[1], tmp_path / "copy"))).max() == 1
    with pytest.raises(ValueError, match="not known whether that reads a smoothed norm"):
        corrected(f"{layer}.novel")


@pytest.mark.cpu_mode
def test_a_rescaled_checkpoint_without_a_record_takes_only_its_own_adapters(tmp_path):
    source = write_model(tmp_path / "float", "qwen3", num_hidden_layers=1)
    static = write_compressed(source, tmp_path / "static", quantization_config(inputs=INT8_STATIC))
    recipe = write_compressed(source, tmp_path / "recipe", quantization_config())
    assert not hasattr(load_model(recipe, enable_lora=True), "w4a8_adapter_hook")
    put(recipe, {"recipe.yaml": b"default_stage:\n  default_modifiers:\n    AWQModifier: {}\n"})
    awq, _ = FORMATS["awq"].write(source, tmp_path / "awq")
    cases = (static, {"activations": "fp8"}, "static INT8"), (awq, {}, "AWQ"), (recipe, {}, "AWQModifier")
    for model, options, sign in cases:
        hook = load_model(model, options, enable_lora=True).w4a8_adapter_hook
        hook("mine", {"base_model_name_or_path": str(model)}, {})
        for base in str(source), None:
            with pytest.raises(ValueError, match=f'has {sign} .* set "base_model_name_or_path" to "{model}"'):
                hook("mine", {"base_model_name_or_path": base}, {})
