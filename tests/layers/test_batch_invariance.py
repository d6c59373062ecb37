"""`VLLM_BATCH_INVARIANT=1`: a request's log-probabilities do not depend on its neighbours, bit for bit."""

import pytest
import torch

from tests.support.engine import decoded_logprobs
from tests.support.large_model import QWEN3_30B_A3B, write_qwen3_moe
from tests.support.models import random_tokens
from tests.support.plugin import in_new_processes, model_of, w4a8_engine
from vllm_w4a8.report import report

pytestmark = pytest.mark.gpu

# Wide enough for the Hopper loop to split K in small batches.
SHAPE = QWEN3_30B_A3B | dict(num_experts=32, num_attention_heads=16)
PROMPT = random_tokens(23)
# The lengths of the prompts before and after it. The last batch is cut in the middle of it.
NEIGHBOURS = [((), (2,)), ((7, 3), (11, 4)), ((300,), (150, 9)), ((3,) * 20, (2,) * 20), ((480, 20), ())]
EAGER, IN_GRAPHS = {}, dict(compilation_config={"cudagraph_capture_sizes": [1, 8, 32]})
# By default attention runs on vLLM's own 8-bit product, and the Triton kernels take vLLM's top-k.
ENGINES = {
    "default": ({}, IN_GRAPHS),
    "int4-linears": ({"attention_bits": 4}, EAGER),
    "triton": ({"attention_bits": 4, "kernels": "triton"}, EAGER),
}
ACTIVATIONS = ("int8", "fp8")


def gaps(model, activations, engines):
    """For each engine, the largest change that each batch makes in the prompt's log-probabilities."""
    found = {}
    for name in engines:
        options, arguments = ENGINES[name]
        arguments = arguments | dict(dtype="bfloat16", max_num_seqs=48, max_num_batched_tokens=512)
        with w4a8_engine(model, options | {"activations": activations}, **arguments) as llm:
            (alone,), found[name] = decoded_logprobs(llm, [PROMPT], 6), []
            for before, after in NEIGHBOURS:
                batch = [random_tokens(length, seed) for seed, length in enumerate(before + after, 1)]
                batch.insert(len(before), PROMPT)
                found[name].append((decoded_logprobs(llm, batch, 6)[len(before)] - alone).abs().max().item())
            print(activations, name, found[name], report(model_of(llm)), flush=True)
    return found


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """The mode must be on before a process starts, and changes it for good."""
    model = write_qwen3_moe(tmp_path_factory.mktemp("model"), SHAPE)
    types = ACTIVATIONS[: 1 + (torch.cuda.get_device_capability() >= (8, 9))]
    jobs = [(model, name, engines) for name in types for engines in (["default"], ["int4-linears", "triton"])]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_BATCH_INVARIANT", "1")
        futures = in_new_processes(gaps, jobs)
    return {(job[1], name): future for job, future in zip(jobs, futures, strict=True) for name in job[2]}


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("activations", ACTIVATIONS)
def test_neighbours_change_nothing(results, activations, engine):
    if (activations, engine) not in results:
        pytest.skip("this GPU has no FP8")
    assert results[activations, engine].result()[engine] == [0] * len(NEIGHBOURS)
