"""What start-up will make of a checkpoint: its own plan, carried out on a model without memory."""

import traceback
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from vllm import EngineArgs
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from ..compat.meta import as_first_rank, in_one_process
from ..errors import NotInCpuMode
from ..layers.base import W4A8Method
from ..layers.select import Selector
from ..layers.target import Target
from ..model_patches.hoist import hoist_norms, norms_of
from ..model_patches.shared_expert import fuse_shared_experts, shared_experts_of
from ..planning.building import answered_by
from ..planning.plan import Plan
from ..report import Report, report, runs_of, weight_count
from .checks import check_flag_acts, check_flag_can_act
from .float_linears import use_gemv
from .head import round_heads
from .startup import plan_model

_HALF = 2  # bytes in a 16-bit float


@dataclass(kw_only=True)
class Forecast:
    serves: bool | None  # None: it cannot be told
    problem: str | None = None  # why not, or why it cannot be told
    format: str | None = None
    report: Report | None = None  # of the first rank
    bytes_unquantized: int = 0  # of all ranks together, at 16 bits
    layers: dict[str, str] = field(default_factory=dict)  # what each runs
    norms: dict[str, bool] = field(default_factory=dict)  # whether each is hoisted
    assumptions: list[str] = field(default_factory=list)  # about values, which headers do not show


def forecast(arguments: EngineArgs, target: Target) -> Forecast:
    """A fault in the checkpoint or the arguments is the result's `problem`. Failing to reach it raises."""
    try:
        with in_one_process():
            config = arguments.create_engine_config()
        parallel = config.parallel_config
        if parallel.world_size_across_dp > parallel.tensor_parallel_size:
            return Forecast(serves=None, problem="only tensor and expert parallelism can be foreseen")
        with set_current_vllm_config(config), as_first_rank(parallel.tensor_parallel_size):
            return _carry_out(config, target)
    except AssertionError as error:
        return Forecast(serves=False, problem=f"vLLM cannot build it so: {_assertion(error)}")
    except (ValueError, NotInCpuMode) as error:
        return Forecast(serves=False, problem=str(error))
    except (AttributeError, ImportError, KeyError, RuntimeError, TypeError) as error:
        return Forecast(serves=None, problem=f"vLLM cannot build it on this machine: {error!r}")


def _assertion(error: AssertionError) -> str:
    """Many of vLLM's have no message."""
    return str(error) or f"{traceback.extract_tb(error.__traceback__)[-1].line} fails"


def _carry_out(config: VllmConfig, target: Target) -> Forecast:
    blueprint, plan = plan_model(config, config.model_config, "", target, download=False)
    form = plan.checkpoint.format_name
    selector = Selector(plan, plan.request, target)
    with answered_by(selector):
        model = blueprint.build()  # even in doubt: it may show that the model cannot be built so
    if plan.doubt:
        return Forecast(serves=None, problem=plan.doubt, format=form)
    check_flag_can_act(plan, blueprint)
    assumptions: dict[str, None] = {}
    for key, layer in selector.layers.items():
        if isinstance(method := getattr(layer, "quant_method", None), W4A8Method):
            leaves = plan.checkpoint.modules.get(selector.planned[key].info.modules[0], {})
            assumptions |= dict.fromkeys(method.foresee(layer, leaves.keys()))
    round_heads(model, blueprint, plan.request.options, target)
    use_gemv(model, config, plan.request.options, target)
    fuse_shared_experts(model, config, plan.request.options, torch.device("meta"))
    if target.capability is not None and None in shared_experts_of(model):
        assumptions["the decode kernels have room for the shared expert"] = None
    hoist_norms(model, config, plan.request.options)
    check_flag_acts(model, plan, blueprint)
    if not target.present and config.parallel_config.tensor_parallel_size > 1:
        assumptions["vLLM does not fuse the all-reduce into the norms"] = None
    summary = report(model)
    return Forecast(
        serves=True,
        format=form,
        report=summary,
        bytes_unquantized=summary.bytes_unquantized
        + _HALF * _held_by_other_ranks(model, selector.layers, plan),
        layers={name: runs for name, (_, runs) in runs_of(model).items()},
        norms={name: reason is None for name, reason in norms_of(model).items()},
        assumptions=list(assumptions),
    )


def _held_by_other_ranks(model: nn.Module, layers: dict[Any, nn.Module], plan: Plan) -> int:
    in_model, count = set(model.modules()), 0
    for key, layer in layers.items():
        if layer in in_model and key in plan.layers and not isinstance(layer, VocabParallelEmbedding):
            count += sum(n * k for n, k in plan.layers[key].info.sizes.values()) - weight_count(layer)
    tables: dict[Any, Any] = {
        layer.weight: layer
        for layer in in_model
        if isinstance(layer, VocabParallelEmbedding) and hasattr(layer, "weight")
    }
    return count + sum(weight.numel() * (table.tp_size - 1) for weight, table in tables.items())
