"""What stops start-up once the whole model is known."""

from dataclasses import asdict
from typing import Any, NoReturn

import torch
from torch import nn
from vllm.distributed import get_pp_group

from ..checkpoints.names import BESIDE_EXPERTS
from ..checkpoints.scheme import Delegated, Scheme
from ..compat.meta import Blueprint
from ..errors import NAME, listed
from ..layers.base import methods_of
from ..layers.quant_activation import QUANT_KEYS
from ..model_patches.hoist import norms_of
from ..options import Options
from ..planning.plan import Plan


def check_flag_can_act(plan: Plan, blueprint: Blueprint) -> None:
    """`check_flag_acts`, as far as it can be told before the weights load."""
    schemes = [layer.scheme for layer in plan.layers.values() if layer.scheme]
    ours = any(isinstance(scheme, Scheme) for scheme in schemes)
    useful = ours or _is_by_choice(plan) or any(scheme.activation in QUANT_KEYS for scheme in schemes)
    if useful and not ours and not blueprint.is_draft:
        options, defaults = asdict(plan.request.options), asdict(Options())
        for key in (
            key
            for key in options
            if key not in ("hoist", "expert_bits", "head_bits") and options[key] != defaults[key]
        ):
            raise ValueError(
                f"{NAME}: option {key!r} would do nothing: every layer here keeps vLLM's own method"
            )
    _check_attention_bits(plan, blueprint)
    if not (useful or blueprint.is_draft or blueprint.vllm_config.parallel_config.pipeline_parallel_size > 1):
        _does_nothing(plan)


def _is_by_choice(plan: Plan) -> bool:
    """Layers are left to vLLM for this card, or an option is set that checks for itself that it acts."""
    options, schemes = plan.request.options, (layer.scheme for layer in plan.layers.values())
    for_card = any(isinstance(scheme, Delegated) and scheme.for_this_card for scheme in schemes)
    return for_card or options.expert_bits is not None or options.head_bits == 8


def _check_attention_bits(plan: Plan, blueprint: Blueprint) -> None:
    whole = not blueprint.is_draft and blueprint.vllm_config.parallel_config.pipeline_parallel_size == 1
    if whole and plan.checkpoint.format and plan.request.options.attention_bits in (4, 8):
        schemes = (layer.scheme for layer in plan.layers.values() if layer.info.kind in BESIDE_EXPERTS)
        if not any(isinstance(scheme, Scheme) and scheme.rounds for scheme in schemes):
            raise ValueError(
                f"{NAME}: option 'attention_bits' would do nothing: it is for layers stored as floats"
            )


def check_flag_acts(model: nn.Module, plan: Plan, blueprint: Blueprint) -> None:
    if blueprint.is_draft or plan.request.options.hoist is False:
        return
    stages: list[Any] = [_is_by_choice(plan) or bool(methods_of(model)) or None in norms_of(model).values()]
    if (group := get_pp_group()).world_size > 1:
        stages *= group.world_size
        torch.distributed.all_gather_object(stages, stages[0], group.cpu_group)
    if not any(stages):
        _does_nothing(plan)


def _does_nothing(plan: Plan) -> NoReturn:
    schemes = {
        layer.scheme.describe() for layer in plan.layers.values() if isinstance(layer.scheme, Delegated)
    }
    runs = f"its layers are {' and '.join(sorted(schemes))}" if schemes else "its layers stay unquantized"
    raise ValueError(
        f"{NAME} would do nothing for this model: {runs}, and no norm can quantize for them. "
        "Serve it without --quantization."
    )


def check_no_probe_leftovers(model: nn.Module) -> None:
    """A model that keeps tables for the whole process could have been given those of the plan's probe."""
    if names := [name for name, buffer in model.named_buffers() if buffer.is_meta]:
        raise RuntimeError(f"{NAME}: after loading, the model has no data for {listed(names)}")
