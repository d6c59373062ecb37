"""The router in the real engine: who multiplies, and that the logits are those of vLLM's router."""

from contextlib import contextmanager
from importlib.util import find_spec

import pytest
import torch
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear

from tests.model_patches.test_architectures import TRACED, write
from tests.support import kernels as k
from tests.support.compressed import edit_checkpoint, read_tensors
from tests.support.engine import decoded_logprobs, prompt_logprobs
from tests.support.float_formats import GPT_OSS, write_gpt_oss
from tests.support.models import random_tokens, write_model
from tests.support.plugin import distance, load_model, model_of, w4a8_engine
from vllm_w4a8.kernels import ops
from vllm_w4a8.model_patches.router import hoist_router, hoisted_router
from vllm_w4a8.report import report

FEW, MANY = random_tokens(24), random_tokens(160)
# What each has, in a bfloat16 model: the type of the router's weight and of its logits, and a bias.
KINDS = {
    "glm4_moe": (torch.float32, torch.float32, False),
    "deepseek_v3": (torch.bfloat16, torch.float32, False),
    "gpt_oss": (torch.bfloat16, torch.bfloat16, True),
    "granitemoe": (torch.bfloat16, torch.bfloat16, False),
}


@pytest.fixture(autouse=True)
def plain_attention(monkeypatch):
    monkeypatch.setenv("VLLM_MLA_DISABLE", "1")


@pytest.fixture(autouse=True)
def routers_without_the_cute_dsl(monkeypatch):
    """vLLM's Hopper kernel for float32 routers is chosen even where it cannot be imported."""
    if k.ON_GPU and not find_spec("cutlass"):
        never = property(lambda gate: False, lambda gate, value: None)
        for switch in "allow_bf16x3_router_gemm", "allow_ll_fp32w_gemm":
            monkeypatch.setattr(GateLinear, switch, never, raising=False)


def checkpoint(directory, architecture):
    if architecture == "gpt_oss":
        return write_gpt_oss(write_model(directory / "float", architecture, **GPT_OSS), directory)[0]
    if architecture == "granitemoe":
        return write_model(directory, architecture)
    fields = dict(moe_router_dtype="float32") if architecture == "deepseek_v3" else {}
    return write(directory, architecture, **fields)


def routers_of(model):
    return [router for module in model.modules() if (router := hoisted_router(module)) is not None]


@contextmanager
def watched(routers):
    """Yield the (router, input, logits) that the experts get, and the calls of vLLM's own product."""
    routed, products, multiply = [], [], GateLinear.forward

    def note(router, inputs, output):
        if isinstance(output, tuple) and output[0].numel():
            routed.append((router, inputs[0].clone(), output[0].clone()))

    hooks = [router.register_forward_hook(note) for router in routers]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(GateLinear, "forward", lambda *given: products.append(1) or multiply(*given))
        yield routed, products
    for hook in hooks:
        hook.remove()


@pytest.mark.parametrize("architecture", KINDS)
def test_the_logits_are_vllms_on_either_side_of_the_limit(tmp_path, architecture):
    with w4a8_engine(checkpoint(tmp_path, architecture), dtype="bfloat16") as llm:
        routers = routers_of(model_of(llm))
        assert report(model_of(llm)).routers_hoisted == len(routers) > 0
        assert len(FEW) <= ops.max_routed_tokens(routers[0].weight) < len(MANY)
        for tokens in FEW, MANY:
            with watched(routers) as (routed, products):
                prompt_logprobs(llm, tokens)
            assert (len(routed), len(products)) == (len(routers), len(routers) * (tokens is MANY))
            for router, x, logits in routed:
                assert (router.weight.dtype, logits.dtype, router.bias is not None) == KINDS[architecture]
                expected = GateLinear.forward(router, x)
                expected = expected[0] if router.return_bias else expected
                rounded = torch.equal(expected, expected.bfloat16().to(expected.dtype))
                assert torch.equal(logits, logits.bfloat16().to(logits.dtype)) == rounded
                slack = 1e-3 if k.ON_GPU else 1e-5  # the kernel normalizes twice, which can move a last bit
                torch.testing.assert_close(logits, expected, atol=slack, rtol=2**-7 if rounded else 0)


@pytest.mark.cpu_mode
@pytest.mark.parametrize("architecture", ["glm4_moe", "gpt_oss"])
def test_a_compiled_model_multiplies_once_and_chooses_as_it_runs(tmp_path, architecture):
    """This back end removes no dead code, and the model is traced once, for its largest batch."""
    model = checkpoint(tmp_path, architecture)
    with w4a8_engine(model, {"hoist": False}) as llm:
        expected = [prompt_logprobs(llm, tokens) for tokens in (FEW, MANY)]
    with w4a8_engine(model, **TRACED) as llm:
        routers = routers_of(model_of(llm))
        for tokens, plain in zip((FEW, MANY), expected, strict=True):
            with torch.profiler.profile(record_shapes=True) as profile, watched(routers) as (_, products):
                torch.testing.assert_close(prompt_logprobs(llm, tokens), plain, atol=1e-5, rtol=0)
            linears = [event.input_shapes[1] for event in profile.events() if event.name == "aten::linear"]
            assert linears.count(list(routers[0].weight.shape)) == len(routers) > 0
            assert len(products) == len(routers) * (tokens is MANY)


@pytest.mark.cpu_mode
@pytest.mark.parametrize(
    "compiled",
    [TRACED, pytest.param(dict(compilation_config={"mode": 3}), marks=pytest.mark.slow)],
    ids=["traced", "inductor"],
)
def test_a_compiled_model_routes_by_reloaded_weights(tmp_path, compiled):
    first = checkpoint(tmp_path / "first", "gpt_oss")
    flipped = {key: tensor.flip(0) for key, tensor in read_tensors(first).items() if ".router." in key}
    second = edit_checkpoint(first, tmp_path / "second", flipped)
    with w4a8_engine(second, {"hoist": False}) as llm:
        expected = prompt_logprobs(llm, FEW)
    with w4a8_engine(first, **compiled) as llm:
        assert report(model_of(llm)).routers_hoisted == 2
        assert distance(prompt_logprobs(llm, FEW), expected) > 0.05
        llm.collective_rpc("reload_weights", kwargs=dict(weights_path=str(second)))
        assert distance(prompt_logprobs(llm, FEW), expected) < 1e-3


@pytest.mark.cpu_mode
@pytest.mark.parametrize("mode", ["plain", "batch-invariant", "sequence-parallel"])
def test_modes_that_keep_vllms_router(tmp_path, monkeypatch, mode):
    """CPU mode cannot start in them, so they are set once the model is loaded."""
    model = load_model(write_model(tmp_path, "mixtral"), {"hoist": False})
    block = model.model.layers[0].block_sparse_moe
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", str(int(mode == "batch-invariant")))
    if mode == "sequence-parallel":
        block.experts.moe_config.moe_parallel_config.sp_size = 2
    hoist_router(block.experts, block.gate)
    assert report(model).routers_hoisted == (mode == "plain")
    assert block.gate(torch.ones(3, 256))[0].shape == ((0,) if mode == "plain" else (3, 4))


@pytest.mark.gpu
@pytest.mark.parametrize("architecture", ["glm4_moe", "gpt_oss"])
def test_routers_in_cuda_graphs(tmp_path, architecture):
    model, found = checkpoint(tmp_path, architecture), []
    graphs = dict(dtype="bfloat16", compilation_config={"cudagraph_capture_sizes": [1, len(FEW), len(MANY)]})
    for hoist in True, False:
        with w4a8_engine(model, {"hoist": hoist}, **graphs) as llm:
            assert bool(report(model_of(llm)).routers_hoisted) == hoist
            found.append([decoded_logprobs(llm, [tokens], new_tokens=2)[0] for tokens in (FEW, MANY)])
    for hoisted, plain in zip(*found, strict=True):
        assert hoisted.isfinite().all() and distance(hoisted, plain) < 0.05
