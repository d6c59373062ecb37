"""Tensor, expert, pipeline and data parallelism: `vllm serve` with real worker processes, in CPU mode."""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

from tests.model_patches.test_architectures import write
from tests.support.compressed import INT8_STATIC, edit_checkpoint, quantization_config, write_compressed
from tests.support.engine import prompt_logprobs
from tests.support.float_formats import EXPERTS, FP4_FORMATS, FP8_FORMATS, GPT_OSS, write_gpt_oss
from tests.support.formats import FORMATS
from tests.support.models import VOCAB_SIZE, load_reference, random_tokens, reference_logprobs, write_model
from tests.support.plugin import distance, w4a8_engine
from tests.support.server import Server

pytestmark = [pytest.mark.cpu_mode, pytest.mark.slow]

PROMPTS = [random_tokens(length, seed=length) for length in (48, 21, 33, 9)]
COMMON = f"""
    --quantization w4a8_moe --skip-tokenizer-init --max-model-len 512 --max-num-seqs 8 --dtype float32
    --max-logprobs {VOCAB_SIZE} --no-enable-prefix-caching --kv-cache-memory-bytes {2**26} --enforce-eager
    --gpu-memory-utilization 0.03
"""


def _logprobs(server, prompt, max_tokens=2):
    answer = server.post("/v1/completions", prompt=prompt, max_tokens=max_tokens, prompt_logprobs=VOCAB_SIZE)
    rows = answer["choices"][0]["prompt_logprobs"][1:]
    return torch.tensor([[row[str(token)]["logprob"] for token in range(VOCAB_SIZE)] for row in rows])


def served(model, arguments, folder, runs):
    """Each prompt's log-probabilities, asked for at once so that every data-parallel rank gets some."""
    server = Server(model, (COMMON + arguments).split(), folder / "server.log", folder / "cache", 400)

    try:
        server.wait_until_up()
        assert all(runs in found for found in server.inspect()["layers"]["routed experts"])
        with ThreadPoolExecutor(len(PROMPTS)) as pool:
            return torch.cat(list(pool.map(partial(_logprobs, server), PROMPTS)))
    finally:
        server.stop()


def in_one_process(model, options=None):
    with w4a8_engine(model, options) as llm:
        return torch.cat([prompt_logprobs(llm, prompt) for prompt in PROMPTS])


@pytest.fixture(scope="module")
def static(tmp_path_factory):
    """The last expert has the widest input scale, and only one rank holds it.

    Attention stays in floats: each shard of an o_proj would fold its own scales, which tips 8-bit roundings.
    """
    folder = tmp_path_factory.mktemp("static")
    source = write_model(folder / "float", "qwen3_moe")
    model = write_compressed(
        source, folder / "model", quantization_config(inputs=INT8_STATIC), skip="self_attn"
    )
    widest = {f"model.layers.{i}.mlp.experts.7.up_proj.input_scale": torch.tensor([0.15]) for i in range(2)}
    return edit_checkpoint(model, folder / "edited", widest)


@pytest.mark.parametrize(
    "arguments",
    [
        "--tensor-parallel-size 2 --enable-expert-parallel",
        "--pipeline-parallel-size 2",
        "--data-parallel-size 2 --enable-expert-parallel",
        "--data-parallel-size 2",
    ],
    ids=["expert", "pipeline", "data-and-expert", "data"],
)
def test_static_scales_give_what_one_process_gives(static, tmp_path, capsys, arguments):
    gap = distance(served(static, arguments, tmp_path, "INT8 (static)"), in_one_process(static))
    with capsys.disabled():
        print(f"\n>> {arguments}: {gap:.6f}")
    assert gap < 2e-3


@pytest.mark.parametrize(
    ("form", "activations"), [("gptq-act-order", "int8"), ("modelopt-by-expert", "int8"), (None, "fp8")]
)
def test_tensor_parallel_shards_may_cut_groups_anywhere(tmp_path, capsys, form, activations):
    sizes = dict(moe_intermediate_size=176, intermediate_size=208, mlp_only_layers=[1])
    model = twin = write_model(tmp_path / "float", "qwen3_moe", **sizes)
    if form:
        model, twin = FORMATS[form].write(model, tmp_path)
    reference = load_reference(twin)
    expected = torch.cat([reference_logprobs(reference, prompt) for prompt in PROMPTS])
    options = json.dumps({"w4a8_moe": {"activations": activations}}, separators=(",", ":"))
    arguments = f"--tensor-parallel-size 2 --additional-config {options}"
    sharded = distance(served(model, arguments, tmp_path, f"x {activations.upper()} (per token)"), expected)
    whole = distance(in_one_process(model, {"activations": activations}), expected)
    with capsys.disabled():
        print(f"\n>> {form}: {sharded:.4f} from floats on two ranks, {whole:.4f} on one")
    assert sharded < 1.2 * whole


@pytest.mark.parametrize("name", ["gpt-oss", "compressed-mxfp4", "modelopt-nvfp4", "deepseek-v4", "block"])
@pytest.mark.parametrize("more", ["", "--enable-expert-parallel"], ids=["tensor", "expert"])
def test_fp4_and_fp8_sources_on_two_ranks(tmp_path, capsys, name, more):
    """Half of the intermediate ends within a group of MXFP4, or within a block of FP8."""
    if name == "gpt-oss":
        model, twin = write_gpt_oss(write_model(tmp_path / "float", "gpt_oss", **GPT_OSS), tmp_path)
    else:
        sizes = dict(moe_intermediate_size=176 if "nvfp4" in name else 160)
        sizes |= (
            {}
            if name == "block"
            else dict(intermediate_size=sizes["moe_intermediate_size"], mlp_only_layers=[1])
        )
        form = FP8_FORMATS[name].of(EXPERTS) if name == "block" else FP4_FORMATS[name]
        model, twin = form.write(write_model(tmp_path / "float", "qwen3_moe", **sizes), tmp_path)
    reference = load_reference(twin)
    expected = torch.cat([reference_logprobs(reference, prompt) for prompt in PROMPTS])
    runs = "from FP8" if name == "block" else "FP4"
    sharded = distance(served(model, f"--tensor-parallel-size 2 {more}", tmp_path, runs), expected)
    whole = distance(in_one_process(model), expected)
    with capsys.disabled():
        print(f"\n>> {name} {more}: {sharded:.4f} from floats on two ranks, {whole:.4f} on one")
    assert sharded < 1.2 * whole


def test_gpt_oss_experts_on_the_ignore_list_are_cut_between_two_ranks(tmp_path):
    """They reach vLLM's own loader, which does not know that gate and up rows alternate."""
    source = write_model(tmp_path / "float", "gpt_oss", **GPT_OSS | dict(intermediate_size=256))
    model, twin = write_gpt_oss(source, tmp_path)
    expected = torch.cat([reference_logprobs(load_reference(twin), prompt) for prompt in PROMPTS])
    arguments = '--tensor-parallel-size 2 --quantization-config {"ignore":["*.layers.0.*"]}'
    assert distance(served(model, arguments, tmp_path, ""), expected) < 0.015


@pytest.mark.parametrize("more", ["", "--enable-expert-parallel"], ids=["tensor", "expert"])
def test_a_fused_shared_expert_is_added_once_over_two_ranks(tmp_path, more):
    """The short prompt's step fuses it. The long one, which starts alike, runs vLLM's."""
    model = write(tmp_path / "model", "glm4_moe", routed_scaling_factor=2.5)
    arguments = f"--tensor-parallel-size 2 {more}"
    server = Server(model, (COMMON + arguments).split(), tmp_path / "server.log", tmp_path / "cache", 400)
    try:
        server.wait_until_up()
        before = server.inspect()["shared_calls"]
        short, long = (_logprobs(server, PROMPTS[0][:length], max_tokens=1) for length in (6, 48))
        assert server.inspect()["shared_calls"] == before + 1
    finally:
        server.stop()
    assert distance(short, long[:5]) < 1e-3
    assert distance(long, in_one_process(model)[:47]) < 0.03
