"""A model under the flag, from its plan to its summary."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from vllm.config import ModelConfig, VllmConfig
from vllm.distributed import is_local_first_rank

from ..checkpoints.checkpoint import Checkpoint
from ..compat.files import find_checkpoint
from ..compat.meta import Blueprint
from ..errors import NAME, logger
from ..layers.base import W4A8Method
from ..layers.linear import W4A8LinearMethod
from ..layers.select import Selector
from ..layers.smoothed_lora import watch_adapters
from ..layers.target import Target
from ..loading.stream import Stream, Tensors
from ..model_patches.hoist import engine_reason, hoist_norms
from ..model_patches.norm_pass import add_norm_pass
from ..model_patches.shared_expert import fuse_shared_experts
from ..planning.building import answered_by
from ..planning.layers import expert_parameters
from ..planning.plan import Plan, Request, plan_by_names, plan_checkpoint
from ..planning.validate import check_all_loaded
from ..report import report
from .activations import await_all_weights, choose_activations
from .balancing import check_experts_can_move
from .checks import check_flag_acts, check_flag_can_act, check_no_probe_leftovers
from .compile_key import extend_compile_key
from .float_linears import use_gemv
from .head import round_heads
from .reloading.model import Reloads, check_bias


def create_model(
    build: Callable[[], nn.Module], config: VllmConfig, model_config: ModelConfig, prefix: str
) -> nn.Module:
    """Stands in for the loader's `create_model`, which is `build`."""
    target = Target.here()
    request = Request.of(config, model_config, target.has_fp4_cores)

    def plan_draft(declared: dict[str, Any] | None) -> Plan:
        checkpoint = find_checkpoint(model_config, config.load_config, declared, download=True)
        return plan_by_names(checkpoint, request, "it is a draft that is built with its target's config")

    if model_config.quantization == NAME:
        blueprint, first = plan_model(config, model_config, prefix, target, download=True)
        if first.doubt and first.checkpoint.headers:
            logger.warning(
                "%s: layers are matched with tensors by their names, because %s", NAME, first.doubt
            )
        selector = Selector(first, request, target)
        if engine_reason(config, request.options) is None:
            add_norm_pass(config)
    else:  # a draft, which is left to vLLM unless its layers ask
        blueprint, selector = (
            Blueprint(config, model_config, prefix),
            Selector(plan_draft, request, target),
        )
    with answered_by(selector):
        model = build()
    if plan := selector.plan:
        check_flag_can_act(plan, blueprint)
        _Startup(model, config, blueprint, Stream(plan, selector.layers, blueprint.dtype))
    return model


def plan_model(
    config: VllmConfig, model_config: ModelConfig, prefix: str, target: Target, download: bool
) -> tuple[Blueprint, Plan]:
    """Without `download`, only configs and headers are fetched."""
    is_target = model_config is config.model_config
    quant_config: Any = (
        config.quant_config
        if is_target
        else VllmConfig.get_quantization_config(model_config, config.load_config)
    )
    checkpoint = find_checkpoint(model_config, config.load_config, quant_config.declared, download)
    quant_config.learn(checkpoint)
    if table := checkpoint.ngram_table_type():  # or the model would tell it by the class of vLLM's config
        model_config.hf_text_config.ple_embedding_dtype = table
    blueprint = Blueprint(config, model_config, prefix)
    request = Request.of(config, model_config, target.has_fp4_cores)
    try:
        return blueprint, plan_checkpoint(blueprint, checkpoint, request)
    except ValueError as error:
        if config.load_config.load_format != "dummy":
            raise
        # A benchmark may have resized the model. Dummy weights need none of the files.
        logger.warning("%s: the config alone decides on the dummy weights. The files gave: %s", NAME, error)
        return blueprint, plan_by_names(Checkpoint(checkpoint.declared), request, "the files do not fit")


class _Startup:
    """Stands in for two methods of one model until it has loaded. Then `Reloads` does.

    vLLM's loaders call `process_weights_after_loading` on any module that has it, the outermost last.
    """

    def __init__(self, model: nn.Module, config: VllmConfig, blueprint: Blueprint, stream: Stream) -> None:
        self.model, self.config, self.blueprint, self.stream = model, config, blueprint, stream
        await_all_weights(model)
        vars(model).update(load_weights=self.load_weights, process_weights_after_loading=self.finish)

    def load_weights(self, weights: Tensors, *args: Any, **kwargs: Any) -> Any:
        loaded = self.stream.load(self.model, weights, *args, **kwargs)
        self.stream.check_nothing_waits()
        for name, layer in self.model.named_modules() if loaded is not None and self.blueprint.tracks else ():
            if isinstance(getattr(layer, "quant_method", None), W4A8LinearMethod):
                check_bias(layer, came=f"{name}.bias" in loaded)
        check_all_loaded(self.model, None if loaded is None else set(loaded), self.blueprint, self._filled())
        return loaded

    def _filled(self) -> Iterator[nn.Parameter]:
        """What the model's loader does not know of. Our layers check for themselves, part by part."""
        yield from self.stream.filled
        for layer in self.stream.layers.values():
            if isinstance(method := getattr(layer, "quant_method", None), W4A8Method):
                yield from (
                    layer.parameters() if isinstance(method, W4A8LinearMethod) else expert_parameters(layer)
                )

    def finish(self) -> None:
        model, plan = self.model, self.stream.plan
        for name in ("load_weights", "process_weights_after_loading"):
            vars(model).pop(name, None)
        choose_activations(model)
        if own_hook := getattr(model, "process_weights_after_loading", None):
            own_hook()
        check_no_probe_leftovers(model)
        round_heads(model, self.blueprint, plan.request.options, Target.here())
        use_gemv(model, self.config, plan.request.options, Target.here())
        check_experts_can_move(model)
        fuse_shared_experts(
            model, self.config, plan.request.options, torch.device(self.config.device_config.device_type)
        )
        hoist_norms(model, self.config, plan.request.options)
        check_flag_acts(model, plan, self.blueprint)
        extend_compile_key(self.config, model, plan.request.options)
        Reloads(model, self.config, self.blueprint, self.stream)
        if self.config.lora_config:
            watch_adapters(model, self.blueprint.model_config, plan)
        if is_local_first_rank():
            logger.info("%s", report(model))
