"""Tokens and experts that move between ranks: each way to dispatch, and vLLM's expert load balancing.

One rank runs on a GPU too. Two are processes in CPU mode.
"""

import pytest
import torch
from vllm.distributed import get_ep_group
from vllm.distributed.eplb.eplb_communicator import TorchDistNcclEplbCommunicator
from vllm.distributed.eplb.eplb_state import compute_logical_maps
from vllm.distributed.eplb.rebalance_execute import rearrange_expert_weights_inplace
from vllm.model_executor.model_loader.reload import (
    finalize_layerwise_reload,
    initialize_layerwise_reload,
    record_metadata_for_reloading,
)

from tests.conftest import ON_GPU
from tests.support.models import write_model
from tests.support.plugin import OWN_ROUTING, in_new_processes
from tests.support.ranks import (
    DEVICE,
    EXPERTS,
    HIDDEN,
    Experts,
    choose,
    random,
    rank_context,
    run,
    worst_error,
)
from vllm_w4a8.engine.balancing import check_experts_can_move
from vllm_w4a8.engine.reloading.checks import check_experts_have_not_moved

TOKENS = 16
TOLERANCE = {"int8": 0.04, "fp8": 0.1}  # the rounding of one token's activations

# The logical expert in each place. The first is vLLM's own, and the others cross between the ranks' halves.
PLACEMENTS = torch.tensor([[0, 1, 2, 3, 4, 5, 0, 1], [5, 4, 2, 5, 3, 0, 1, 2], [3, 3, 1, 0, 2, 3, 5, 4]])
BALANCED = {
    "static-scales": ("static", False),
    "biases": ("awq", True),
    "input-orders": ("gptq-act-order", False),
    "one-pre-quant-scale": ("modelopt", False),
    "pre-quant-scales-and-biases": ("modelopt-by-expert", True),
}


def tokens(rank):
    return random(f"x{rank}", TOKENS, HIDDEN), random(f"logits{rank}", TOKENS, EXPERTS)


def errors_of_unequal_tokens(config, rank, **arguments):
    """Every other token is 10,000 times smaller, so a scale for all of them would round those to zero."""
    experts, (x, logits) = Experts("awq"), tokens(rank)
    x[rank::2] /= 10_000
    layers = {name: experts.layer(config, {"activations": name}, **arguments) for name in TOLERANCE}
    kernel = layers["int8"].routed_experts.quant_method.moe_kernel
    errors = {
        name: worst_error(run(config, layer, x, logits), experts.expected(x, logits))
        for name, layer in layers.items()
    }
    return type(kernel.prepare_finalize).__name__ if kernel else "fused top-k", errors


class Balanced:
    """A layer with two redundant experts, and the state that vLLM's model runner would keep for it."""

    def __init__(self, config, experts, options=None):
        config.parallel_config.enable_eplb = True  # vLLM allows the flag only on several GPUs
        # On a CPU, vLLM's router does not look up an expert's place.
        routing = {} if ON_GPU else dict(custom_routing_function=self.route)
        self.layer = experts.layer(config, options, enable_eplb=True, num_redundant_experts=2, **routing)
        config.parallel_config.enable_eplb = False
        self.layer.eplb_state.should_record_tensor = torch.tensor(True, device=DEVICE)
        self.layer.eplb_state.num_unpadded_tokens_tensors = [torch.tensor(TOKENS, device=DEVICE).int()]
        self.announce(PLACEMENTS[:1])

    def route(self, hidden_states, gating_output, topk, renormalize):
        (weights, ids), state = choose(gating_output), self.layer.eplb_state
        replicas = torch.arange(len(ids))[:, None] % state.logical_replica_count[ids]
        return weights, state.logical_to_physical_map[ids, replicas].int()

    def announce(self, placement):
        maps = (table.to(DEVICE) for table in compute_logical_maps(placement, EXPERTS))
        self.layer.set_eplb_state(0, torch.zeros_like(placement, dtype=torch.int32, device=DEVICE), *maps)

    def move(self, old, new):
        rows = [w.view(torch.uint8) if w.element_size() == 1 else w for w in self.layer.get_expert_weights()]
        buffers, group = [torch.empty_like(w) for w in rows], get_ep_group().device_group
        rearrange_expert_weights_inplace(
            old, new, [rows], buffers, group, TorchDistNcclEplbCommunicator(group)
        )


def errors_of_moving_experts(config, rank, case):
    """From floats at the start; from the start after each move, and before the router knows of it."""
    experts, inputs = Experts(*BALANCED[case]), tokens(rank)
    balanced = Balanced(config, experts)
    check_experts_can_move(balanced.layer)
    check_experts_have_not_moved(balanced.layer)
    start, after, unannounced = run(config, balanced.layer, *inputs), [], []
    for old, new in zip(PLACEMENTS[:-1, None], PLACEMENTS[1:, None], strict=True):
        balanced.move(old, new)
        unannounced.append(worst_error(run(config, balanced.layer, *inputs), start))
        balanced.announce(new)
        after.append(worst_error(run(config, balanced.layer, *inputs), start))
    with pytest.raises(ValueError, match="cannot reload weights once --enable-eplb has moved experts"):
        check_experts_have_not_moved(balanced.layer)
    return worst_error(start, experts.expected(*inputs)), max(after), min(unannounced)


def check_moves(from_floats, after, unannounced):
    assert from_floats < 0.1 and unannounced > 0.5
    assert after < 1e-6  # the ranks' sums have other terms


def refusal_of_uneven_layouts(config, options):
    """Only the first rank holds expert 2."""
    experts = Experts("awq")
    experts.tensors["2.down_proj.scales"][0] *= 300
    try:
        return check_experts_can_move(Balanced(config, experts, options).layer)
    except ValueError as error:
        return str(error)


def input_scale_after_a_reload(config):
    """The widest scale is the last expert's, which comes after all that the first rank holds."""
    experts = Experts("static")
    layer, found = experts.staged(config), []
    record_metadata_for_reloading(layer)
    list(layer.load_weights(experts.tensors.items()))
    layer.routed_experts.quant_method.process_weights_after_loading(layer.routed_experts)
    for widest in 4.0, 2.0:
        initialize_layerwise_reload(layer)
        list(
            layer.load_weights((experts.tensors | {"5.up_proj.input_scale": torch.tensor([widest])}).items())
        )
        finalize_layerwise_reload(layer, config.model_config)
        found.append(layer.routed_experts.w13_input_scale.item())
    return found


def on_one_of_two_ranks(model, folder, rank):
    with rank_context(model, folder, rank, 2, enable_expert_parallel=True) as config:
        found = {case: errors_of_moving_experts(config, rank, case) for case in BALANCED}
        found["uneven"] = [refusal_of_uneven_layouts(config, {"exact_scales": on}) for on in (False, True)]
        found["reload"] = input_scale_after_a_reload(config)
        found["expert parallel"] = errors_of_unequal_tokens(config, rank)
        config.parallel_config.enable_expert_parallel = False
        found["data parallel"] = errors_of_unequal_tokens(config, rank)
    return found


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("float"), "qwen3_moe", num_hidden_layers=1)


@pytest.fixture(scope="module")
def two_ranks(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    ranks = in_new_processes(on_one_of_two_ranks, [(model, folder, rank) for rank in range(2)])
    return [rank.result() for rank in ranks]


@pytest.mark.parametrize(
    ("arguments", "path"), [({}, "fused top-k"), (OWN_ROUTING, "MoEPrepareAndFinalizeNoDPEPModular")]
)
def test_a_small_token_keeps_its_own_scale_on_one_rank(model, tmp_path, arguments, path):
    with rank_context(model, tmp_path) as config:
        taken, errors = errors_of_unequal_tokens(config, 0, **arguments)
    assert taken == path and all(errors[name] < TOLERANCE[name] for name in errors), (taken, errors)


@pytest.mark.cpu_mode
@pytest.mark.parametrize(
    ("parallelism", "path"),
    [
        ("expert parallel", "MoEPrepareAndFinalizeNaiveDPEPModular"),
        ("data parallel", "MoEPrepareAndFinalizeNaiveDPEPModular"),
    ],
)
def test_a_small_token_keeps_its_own_scale_between_ranks(two_ranks, parallelism, path):
    for taken, errors in (rank[parallelism] for rank in two_ranks):
        assert taken == path and all(errors[name] < TOLERANCE[name] for name in errors), (taken, errors)


@pytest.mark.gpu
@pytest.mark.parametrize("case", BALANCED)
def test_experts_may_move_within_a_gpu(model, tmp_path, case):
    with rank_context(model, tmp_path) as config:
        check_moves(*errors_of_moving_experts(config, 0, case))


@pytest.mark.cpu_mode
@pytest.mark.parametrize("case", BALANCED)
def test_experts_may_move_between_ranks(two_ranks, case):
    for rank in two_ranks:
        check_moves(*rank[case])


@pytest.mark.cpu_mode
def test_experts_in_different_layouts_are_refused_on_every_rank(two_ranks):
    for by_default, with_exact_scales in (rank["uneven"] for rank in two_ranks):
        assert "needs all experts in one layout" in by_default and '"exact_scales": true' in by_default
        assert with_exact_scales is None


@pytest.mark.cpu_mode
def test_a_reload_waits_for_the_input_scales_of_other_ranks(two_ranks):
    assert [rank["reload"] for rank in two_ranks] == [[4.0, 2.0]] * 2
