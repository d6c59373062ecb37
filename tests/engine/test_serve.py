"""`vllm serve --quantization w4a8_moe`, compiled and in CUDA graphs, against the eager reference kernels.

On a GPU the model has Qwen3-30B-A3B's layer shape, and the servers start side by side: allow 3 GB of GPU
memory each, and 10 GB of disk. CPU mode runs the same steps on one small model. The differences are printed.
Server logs stay in pytest's temporary directory.
"""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter

import pytest
import torch

from tests.support.compressed import FP8_STATIC, INT8_STATIC, quantization_config
from tests.support.large_model import LAYERS, QWEN3_30B_A3B, VOCAB_SIZE, write_qwen3_moe
from tests.support.server import Server
from vllm_w4a8 import cpu
from vllm_w4a8.kernels.backends import for_capability
from vllm_w4a8.kernels.runtime.device import capability

ON_GPU = not cpu.enabled() and torch.cuda.is_available()
CAPABILITY = capability(torch.device("cuda")) if ON_GPU else None


@dataclass(frozen=True)
class Scheme:
    inputs: dict | None  # None: a BF16 checkpoint, quantized as it loads
    activations: str  # as the summary has it
    tolerance: float


# The tolerance is for the mean absolute difference in log-probability. Compiling changes some 16-bit
# roundings, which tips 8-bit ones, so the difference is about that scheme's own rounding error: between
# bfloat16 and float32 runs of the reference it is 0.03, 0.07 and 0.06.
SCHEMES = {
    "dynamic-int8": Scheme(None, "INT8 (per token)", 0.06),
    "static-int8": Scheme(INT8_STATIC, "INT8 (static)", 0.11),
    "static-fp8": Scheme(FP8_STATIC, "FP8 (static)", 0.11),
}

if ON_GPU:
    SHAPE, KERNELS = QWEN3_30B_A3B, ("auto", "ampere", "triton")
    NAMES = [name for name in SCHEMES if "fp8" not in name or CAPABILITY >= 89]
else:
    SHAPE = QWEN3_30B_A3B | dict(hidden_size=256, moe_intermediate_size=128, num_experts=16)
    SHAPE |= dict(num_attention_heads=2, num_key_value_heads=1)
    KERNELS, NAMES = ("auto",), ["static-int8"]
CASES = [(name, kernels) for name in NAMES for kernels in KERNELS]

GRAPH_SIZES = [1, 8, 32]
# Prompt lengths, a request a row: all in graphs, with padding; a batch that decodes with padding; no graph.
IN_GRAPHS, BATCH, LONG = [24], [5, 9, 17, 33, 12], [400]
NEW_TOKENS = 12
PATIENCE = 270  # seconds for a server to start


def arguments(kernels):
    common = f"""
        --quantization w4a8_moe --skip-tokenizer-init --max-model-len 512 --max-num-seqs 8
        --max-num-batched-tokens 512 --max-logprobs {VOCAB_SIZE} --no-enable-prefix-caching
        --kv-cache-memory-bytes {2**26} --gpu-memory-utilization 0.03
    """.split()
    common += ["--additional-config", json.dumps({"w4a8_moe": {"kernels": kernels}})]
    if kernels == "reference":
        return [*common, "--enforce-eager"]
    compilation = {"cudagraph_capture_sizes": GRAPH_SIZES} if ON_GPU else {"mode": 3}
    return [*common, "--compilation-config", json.dumps(compilation)]


def complete(server, prompts, new_tokens):
    """For each prompt: it with its continuation, and the distribution of each token after the first."""
    request = dict(prompt=prompts, max_tokens=new_tokens, temperature=0, ignore_eos=True)
    request |= dict(logprobs=VOCAB_SIZE, prompt_logprobs=VOCAB_SIZE)
    request |= dict(return_token_ids=True, return_tokens_as_token_ids=True)
    choices = sorted(server.post("/v1/completions", **request)["choices"], key=lambda choice: choice["index"])
    results, vocabulary = [], range(VOCAB_SIZE)
    for prompt, choice in zip(prompts, choices, strict=True):
        rows = [[row[str(token)]["logprob"] for token in vocabulary] for row in choice["prompt_logprobs"][1:]]
        for row in choice["logprobs"]["top_logprobs"]:
            rows.append([row[f"token_id:{token}"] for token in vocabulary])
        results.append((prompt + choice["token_ids"], torch.tensor(rows)))
    return results


@dataclass
class Measurement:
    prompt: torch.Tensor  # the difference from the reference at each position
    decode: torch.Tensor
    state: dict  # the worker's, after all requests
    calls: list[int]  # MoE calls that ran Python: in start-up and after each request


def measure(server, reference):
    """The reference scores the server's own continuations, so the two cannot drift apart."""
    generator, prompt_gaps, decode_gaps = torch.Generator().manual_seed(0), [], []
    calls = [server.inspect()["moe_calls"]]
    for lengths in IN_GRAPHS, BATCH, LONG:
        prompts = [torch.randint(3, VOCAB_SIZE, (size,), generator=generator).tolist() for size in lengths]
        results = complete(server, prompts, NEW_TOKENS)
        calls.append(server.inspect()["moe_calls"])
        scored = complete(reference, [tokens[:-1] for tokens, _ in results], 1)
        for length, (_, logprobs), (_, expected) in zip(lengths, results, scored, strict=True):
            gaps = (logprobs - expected).abs().mean(-1)
            prompt_gaps.append(gaps[:length])
            decode_gaps.append(gaps[length:])
    return Measurement(torch.cat(prompt_gaps), torch.cat(decode_gaps), server.inspect(), calls)


@pytest.fixture(scope="module")
def selected(request):
    """The cases that this run has tests of."""
    given = [item.callspec.params for item in request.session.items if item.module is request.module]
    return [(name, kernels) for name, kernels in CASES if dict(name=name, kernels=kernels) in given]


@pytest.fixture(scope="module")
def servers(tmp_path_factory, selected):
    logs, work = tmp_path_factory.mktemp("server-logs"), tmp_path_factory.mktemp("servers")
    started = {}
    with ExitStack() as stack:
        stack.callback(shutil.rmtree, work)
        for name, cases in groupby(selected, itemgetter(0)):
            inputs = SCHEMES[name].inputs
            quantization = inputs and quantization_config(inputs=inputs, ignore=["re:.*mlp.gate$"])
            model = write_qwen3_moe(work / name, SHAPE, quantization)
            for kernels in (*map(itemgetter(1), cases), "reference"):
                log = logs / f"{name}-{kernels}.log"
                started[name, kernels] = Server(model, arguments(kernels), log, work / "cache", PATIENCE)
                stack.callback(started[name, kernels].stop)
        yield started


@pytest.fixture(scope="module")
def measurements(servers, selected):
    """Futures, so that one server's failure fails only its own tests."""
    with ThreadPoolExecutor(len(CASES)) as pool:
        return {case: pool.submit(measure, servers[case], servers[case[0], "reference"]) for case in selected}


@pytest.mark.parametrize(("name", "kernels"), CASES)
def test_log_probabilities_agree_with_the_reference(servers, measurements, capsys, name, kernels):
    found, tolerance = measurements[name, kernels].result(), SCHEMES[name].tolerance
    seconds, peak = servers[name, kernels].start_up_seconds, found.state["peak_gpu_bytes"] / 2**30
    with capsys.disabled():
        print(f"\n{name}, {kernels}: up in {seconds:.0f} s, peak {peak:.1f} GiB, MoE calls {found.calls}")
        print(f"  experts: {found.state['layers']['routed experts']}")
        for phase, gaps in ("prompt", found.prompt), ("decode", found.decode):
            print(f"  {phase}: mean {gaps.mean():.4f}, median {gaps.median():.4f}, worst {gaps.max():.4f}")
    for gaps in found.prompt, found.decode:
        assert gaps.mean() < tolerance
        assert gaps.max() < 0.5  # one layer's wrong experts put a token off by about 0.6


@pytest.mark.parametrize(("name", "kernels"), CASES)
def test_the_kernels_asked_for_ran(servers, measurements, name, kernels):
    backend = kernels if kernels != "auto" else for_capability(CAPABILITY).name if ON_GPU else "reference"
    runs = f"INT4 (groups of {128 if SCHEMES[name].inputs else 64}) x {SCHEMES[name].activations} on"
    for state, expected in (
        (measurements[name, kernels].result().state, backend),
        (servers[name, "reference"].inspect(), "reference"),
    ):
        ((experts, count),) = state["layers"]["routed experts"].items()
        assert experts.startswith(f"{runs} {expected} with") and count == LAYERS
        assert expected == "triton" or experts.endswith("fused top-k")
        if SCHEMES[name].inputs:
            assert state["layers"]["attention"] == {f"{runs} {expected}": 2 * LAYERS}


@pytest.mark.parametrize(("name", "kernels"), CASES)
def test_every_moe_call_gets_the_norms_activation(measurements, name, kernels):
    found = measurements[name, kernels].result()
    assert (found.state["norms_hoisted"], found.state["routers_hoisted"]) == (2 * LAYERS, LAYERS)
    assert found.state["moe_hand_overs"] == found.state["moe_calls"] > found.calls[0]
    assert (found.state["moe_fused_norms"] > 0) == (kernels != "triton")  # there vLLM's modular kernel runs


@pytest.mark.parametrize(("name", "kernels"), CASES)
def test_the_model_is_compiled_and_replayed(measurements, name, kernels):
    found = measurements[name, kernels].result()
    assert found.state["inductor_graphs"] > 0
    if ON_GPU:
        assert found.state["cuda_graphs"] >= len(GRAPH_SIZES)
        assert found.calls[1] == found.calls[0]  # the first request ran no Python in the model
        assert found.state["repeated_calls"] > 0
