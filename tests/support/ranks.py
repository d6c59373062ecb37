"""vLLM's MoE layer on one of several data-parallel ranks, with no model around it."""

import zlib
from contextlib import contextmanager
from dataclasses import asdict
from datetime import timedelta

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import (
    cleanup_dist_env_and_memory,
    destroy_model_parallel,
    init_distributed_environment,
    initialize_model_parallel,
)
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe import FusedMoEFactory
from vllm.model_executor.model_loader import get_model
from vllm.v1.worker.workspace import init_workspace_manager, reset_workspace_manager

from tests.conftest import ON_GPU
from tests.support.compressed import FP8_STATIC, quantization_config
from tests.support.formats import FORMATS, Format, compressed, seeded
from tests.support.plugin import engine_config
from vllm_w4a8.config import W4A8Config
from vllm_w4a8.layers.select import SingleLayers
from vllm_w4a8.planning.building import answered_by
from vllm_w4a8.report import report

EXPERTS, TOP_K, HIDDEN, WIDTH = 6, 2, 256, 128
DEVICE, DTYPE = (torch.device("cuda", 0), torch.bfloat16) if ON_GPU else (torch.device("cpu"), torch.float32)
STATIC = Format(
    quantization_config(symmetric=False, inputs=FP8_STATIC),
    lambda rounded: compressed(rounded) | dict(input_scale=torch.tensor([8 / 448])),
    dict(symmetric=False),
)


def random(name, *shape):
    return torch.randn(shape, generator=seeded(name))


@contextmanager
def rank_context(model, folder, rank=0, ranks=1, **arguments):
    """Yield this rank's config. The ranks meet through a file in `folder`."""
    config = engine_config(model, dtype=DTYPE, data_parallel_size=ranks, **arguments)
    config.parallel_config.data_parallel_rank = config.parallel_config.data_parallel_index = rank
    backend = "nccl" if ON_GPU else "gloo"
    init_distributed_environment(ranks, rank, f"file://{folder}/ranks", rank, backend, timedelta(seconds=120))
    init_workspace_manager(DEVICE)
    try:
        with set_current_vllm_config(config), torch.no_grad(), answered_by(SingleLayers()):
            initialize_model_parallel(1, 1)
            yield config
    finally:
        reset_workspace_manager()
        cleanup_dist_env_and_memory()


class Experts:
    """A layer's tensors in one of `FORMATS` or "static", and their floats. Its input scales differ."""

    def __init__(self, form, has_bias=False):
        self.form, self.has_bias = STATIC if form == "static" else FORMATS[form], has_bias
        self.tensors, self.floats = {}, {}
        for name in (f"{e}.{leaf}_proj" for e in range(EXPERTS) for leaf in ("gate", "up", "down")):
            rows, columns = (HIDDEN, WIDTH) if "down" in name else (WIDTH, HIDDEN)
            rounded = self.form.round(f"experts.{name}", random(name, rows, columns) / columns**0.5)
            self.tensors |= self.form.store(name, rounded)
            self.floats[name] = rounded.floats()
            if has_bias:
                self.tensors[f"{name}.bias"] = random(f"{name}.bias", rows) / 2
            if f"{name}.input_scale" in self.tensors:
                self.tensors[f"{name}.input_scale"] *= 1 + zlib.crc32(name.encode()) % 97 / 50

    def expected(self, x, logits):
        def linear(rows, name):
            return torch.nn.functional.linear(rows, self.floats[name], self.tensors.get(f"{name}.bias"))

        weights, ids = choose(logits)
        out = torch.zeros_like(x)
        for e in range(EXPERTS):
            hidden = torch.nn.functional.silu(linear(x, f"{e}.gate_proj")) * linear(x, f"{e}.up_proj")
            out += linear(hidden, f"{e}.down_proj") * (weights * (ids == e)).sum(-1, keepdim=True)
        return out

    def staged(self, config, options=None, **arguments):
        """The layer before any tensor has come."""
        config.additional_config = {"w4a8_moe": options or {}}
        arguments |= dict(
            params_dtype=DTYPE, quant_config=W4A8Config(self.form.config), has_bias=self.has_bias
        )
        prefix = f"layers.{len(config.compilation_config.static_forward_context)}.mlp.experts"
        with DEVICE:
            return FusedMoEFactory(EXPERTS, TOP_K, HIDDEN, WIDTH, prefix=prefix, **arguments)

    def layer(self, config, options=None, **arguments):
        layer = self.staged(config, options, **arguments)
        list(layer.load_weights(self.tensors.items()))
        layer.routed_experts.quant_method.process_weights_after_loading(layer.routed_experts)
        return layer


def choose(logits):
    best, ids = logits.topk(TOP_K)
    return best.softmax(-1), ids


def run(config, layer, x, logits):
    """Every rank must bring as many tokens."""
    ranks = config.parallel_config.data_parallel_size
    counts = torch.full((ranks,), len(x), dtype=torch.int32) if ranks > 1 else None
    with set_forward_context(None, config, num_tokens=len(x), num_tokens_across_dp=counts):
        return layer(hidden_states=x.to(DEVICE, DTYPE), router_logits=logits.to(DEVICE)).float().cpu()


def worst_error(actual, expected):
    """Of any token, relative to that token's own size."""
    return ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).max().item()


def first_ranks_outcomes(cases, folder, rank, ranks):
    """Load each (model, expert parallelism) as one of real tensor-parallel ranks: its report, or None."""
    outcomes = []
    init_distributed_environment(ranks, rank, f"file://{folder}/ranks", rank, "gloo", timedelta(seconds=300))
    for model, by_expert in cases:
        config = engine_config(model, tensor_parallel_size=ranks, enable_expert_parallel=by_expert)
        with set_current_vllm_config(config), torch.no_grad():
            initialize_model_parallel(ranks, 1)
            try:
                outcomes.append(asdict(report(get_model(vllm_config=config))))
            except AssertionError:
                outcomes.append(None)
            destroy_model_parallel()
    return outcomes
