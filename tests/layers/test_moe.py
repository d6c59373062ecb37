"""vLLM's MoE layer on our method, with no model around it."""

import re
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import Gemma4TextConfig
from vllm.forward_context import get_forward_context, set_forward_context
from vllm.model_executor.layers.fused_moe import FusedMoEFactory, MoERunner
from vllm.model_executor.layers.fused_moe.router.custom_routing_router import CustomRoutingRouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
from vllm.model_executor.models.gemma4 import Gemma4Router

from tests.support.compressed import FP8_PER_TOKEN, INT8_PER_TOKEN, quantization_config, write_compressed
from tests.support.models import write_model
from tests.support.plugin import OWN_ROUTING, layer_context
from vllm_w4a8.loading.moe_support import RouterNeed

pytestmark = pytest.mark.cpu_mode

EXPERTS, TOP_K, HIDDEN, WIDTH, TOKENS = 8, 3, 256, 128, 19


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("float"), "qwen3_moe")


def loaded_layer(config, name, **arguments):
    """A layer with the same random weights every time."""
    layer = FusedMoEFactory(
        EXPERTS, TOP_K, HIDDEN, WIDTH, quant_config=config.quant_config, prefix=f"{name}.experts", **arguments
    )
    generator = torch.Generator().manual_seed(0)
    shapes = dict(gate_proj=(WIDTH, HIDDEN), up_proj=(WIDTH, HIDDEN), down_proj=(HIDDEN, WIDTH))
    tensors = {
        f"{expert}.{projection}.weight": torch.randn(shape, generator=generator) / shape[1] ** 0.5
        for expert in range(EXPERTS)
        for projection, shape in shapes.items()
    }
    list(layer.load_weights(tensors.items()))
    return layer


def inputs():
    generator = torch.Generator().manual_seed(1)
    return torch.randn(TOKENS, HIDDEN, generator=generator), torch.randn(TOKENS, EXPERTS, generator=generator)


def run(config, layer, x, logits, padding=None):
    with set_forward_context(None, config, num_tokens=len(x)):
        get_forward_context().is_padding = padding
        return layer(hidden_states=x, router_logits=logits)


BIAS = torch.tensor([0.3, -0.2, 0.0, 0.1, -0.4, 0.25, 0.15, -0.1])
GROUPS = dict(use_grouped_topk=True, num_expert_group=4, topk_group=2)
SIGMOID = dict(scoring_func="sigmoid")
SCALED_BIAS = dict(e_score_correction_bias=BIAS, routed_scaling_factor=2.5)
ROUTERS = {
    "qwen": {},
    "sigmoid": SIGMOID,
    "minimax": SIGMOID | dict(e_score_correction_bias=BIAS),
    "ernie": SCALED_BIAS,
    "deepseek-v2": GROUPS | dict(routed_scaling_factor=16.0),
    "deepseek-v3": GROUPS | SIGMOID | SCALED_BIAS,
    "biased softmax groups": GROUPS | SCALED_BIAS,
    "glm": GROUPS | SIGMOID | SCALED_BIAS | dict(num_expert_group=1, topk_group=1),
    "deepseek-v4": SCALED_BIAS | dict(scoring_func="sqrtsoftplus"),
}


@pytest.mark.parametrize("name", ROUTERS)
def test_fused_top_k_gives_what_vllms_router_gives(model, name):
    with layer_context(model) as config:
        for renormalize in [True] if name == "deepseek-v4" else [True, False]:
            layers = []
            for returned in False, True:  # which takes vLLM's router; a CPU engine would refuse the flag
                config.aux_output_config.enable_return_routed_experts = returned
                layers.append(
                    loaded_layer(config, f"{renormalize}{returned}", renormalize=renormalize, **ROUTERS[name])
                )
            assert [layer.is_monolithic for layer in layers] == [True, False]
            torch.testing.assert_close(*(run(config, layer, *inputs()) for layer in layers))


def test_gemmas_own_routing_is_fused_with_its_scales_as_they_are_now(model):
    with layer_context(model) as config:
        router = Gemma4Router(Gemma4TextConfig(hidden_size=HIDDEN, num_experts=EXPERTS))
        functions = {"known": router.routing_function, "unknown": partial(router.routing_function)}
        layers = [loaded_layer(config, name, custom_routing_function=f) for name, f in functions.items()]
        router.per_expert_scale.data = 1 + BIAS
        assert [layer.is_monolithic for layer in layers] == [True, False]
        torch.testing.assert_close(*(run(config, layer, *inputs()) for layer in layers))


def test_fused_top_k_reads_the_bias_as_it_is_now(model):
    bias = BIAS.clone()
    with layer_context(model) as config:
        early = loaded_layer(config, "early", e_score_correction_bias=bias, **SIGMOID)
        before = run(config, early, *inputs())
        bias.neg_()
        late = loaded_layer(config, "late", e_score_correction_bias=-BIAS, **SIGMOID)
        after, expected = (run(config, layer, *inputs()) for layer in (early, late))
    assert torch.equal(after, expected) and not torch.equal(after, before)


@pytest.mark.parametrize("routing", [{}, OWN_ROUTING], ids=["fused", "modular"])
def test_shared_experts_are_added_once(model, routing):
    shared, (x, logits) = torch.nn.Linear(HIDDEN, HIDDEN), inputs()
    with layer_context(model) as config:
        both = run(config, loaded_layer(config, "both", shared_experts=shared, **routing), x, logits)
        routed = run(config, loaded_layer(config, "routed", **routing), x, logits)
        torch.testing.assert_close(both, routed + shared(x))


def test_fused_top_k_gives_padding_rows_no_expert(model):
    padding = torch.arange(TOKENS) >= 15
    with layer_context(model) as config:
        layer = loaded_layer(config, "padded")
        whole, padded = run(config, layer, *inputs()), run(config, layer, *inputs(), padding)
    assert whole[15:].any() and not padded[15:].any()
    assert torch.equal(padded[:15], whole[:15])


class Writes(TorchDispatchMode):
    """Records where each copy goes."""

    def __init__(self):
        super().__init__()
        self.targets = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.aten.copy_.default and args[0].shape == (TOKENS, HIDDEN):
            self.targets.append(args[0])
        return op(*args, **kwargs or {})


def test_the_modular_kernel_does_not_copy_the_output(model):
    (x, logits), writes = inputs(), Writes()
    with layer_context(model) as config:
        experts = loaded_layer(config, "modular", **OWN_ROUTING).routed_experts
        weights, ids = logits.softmax(-1).topk(TOP_K)
        with writes:
            out = experts.forward_modular(x, weights, ids)
    # The one write is the reference op's own.
    assert [target.data_ptr() for target in writes.targets if target.dtype == x.dtype] == [out.data_ptr()]


class OwnRouter(FusedTopKRouter):
    pass


class OwnRunner(MoERunner):
    pass


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (GROUPS | dict(num_expert_group=3), RouterNeed.UNCLEAR),
        (GROUPS | dict(topk_group=1), RouterNeed.UNCLEAR),
        (dict(routed_scaling_factor=2.5), RouterNeed.UNCLEAR),
        (OWN_ROUTING, RouterNeed.CUSTOM),
        (dict(router=OwnRouter(TOP_K, EXPERTS)), RouterNeed.CUSTOM),
        (dict(router=CustomRoutingRouter(TOP_K, EXPERTS, **OWN_ROUTING)), RouterNeed.CUSTOM),
        (SIGMOID | dict(runner_cls=OwnRunner), RouterNeed.CUSTOM),
    ],
)
def test_any_other_routing_stays_with_vllm(model, arguments, reason):
    with layer_context(model) as config:
        layer = loaded_layer(config, "other", **arguments)
    assert not layer.is_monolithic
    assert layer.routed_experts.quant_method.describe().endswith(f"with vLLM's top-k ({reason.value})")


@pytest.mark.parametrize(
    ("arguments", "engine_arguments", "feature"),
    [
        (dict(activation="gelu", swiglu_limit=7.0), {}, "swiglu_limit, swiglu_alpha or swiglu_beta with"),
        ({}, dict(moe_backend="triton"), "--moe-backend triton"),
    ],
)
def test_what_the_experts_cannot_run_is_refused_by_name(model, arguments, engine_arguments, feature):
    with (
        layer_context(model, **engine_arguments) as config,
        pytest.raises(ValueError, match=re.escape(f"w4a8_moe does not support {feature}")),
    ):
        loaded_layer(config, "refused", **arguments)


@pytest.mark.parametrize("activations", [INT8_PER_TOKEN, FP8_PER_TOKEN], ids=["int8", "fp8"])
def test_a_benchmark_can_fill_a_layer_with_random_values(model, tmp_path, activations):
    checkpoint = write_compressed(model, tmp_path, quantization_config(inputs=activations))
    with layer_context(checkpoint, load_format="dummy", dtype="bfloat16") as config, torch.inference_mode():
        layer = FusedMoEFactory(
            *(EXPERTS, TOP_K, HIDDEN, WIDTH),
            params_dtype=torch.bfloat16,
            quant_config=config.quant_config,
            prefix="model.layers.0.mlp.experts",
        )
        for parameter in layer.parameters():
            parameter.uniform_(0.003, 0.006) if parameter.is_floating_point() else parameter.random_(0, 256)
        layer.routed_experts.quant_method.process_weights_after_loading(layer.routed_experts)
        out = run(config, layer, *(tensor.bfloat16() for tensor in inputs()))
    assert layer.is_monolithic
    assert out.dtype == torch.bfloat16 and out.isfinite().all() and out.any()
