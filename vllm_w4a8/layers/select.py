"""Gives each layer the method that the plan has for it, while vLLM builds the model."""

import copy
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import nn
from vllm import envs
from vllm.config import get_current_vllm_config, get_current_vllm_config_or_none
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig, QuantizeMethodBase

from ..checkpoints.checkpoint import Checkpoint
from ..checkpoints.scheme import Delegated, Scheme, StockConfig
from ..compat.internals import set_input_quant_key
from ..errors import NAME, logger
from ..kernels.quant_types import FP8
from ..planning.guess import Guesses
from ..planning.layers import WEIGHTED, Key
from ..planning.plan import LayerPlan, Plan, Request, plan_by_names, plan_layer
from ..planning.probe import PlainExperts
from .base import Settings
from .linear import W4A8LinearMethod
from .moe import W4A8MoEMethod
from .quant_activation import QUANT_KEYS
from .refusals import check_card, check_engine
from .target import Target

Planner = Callable[[dict[str, Any] | None], Plan]


class Selector:
    """For one model. A layer that the plan does not have is planned as it comes, by its name."""

    def __init__(self, plan: Plan | Planner, request: Request, target: Target) -> None:
        """A `Planner` is asked at the first layer, with the config that this was built with."""
        self.given, self.request, self.target = plan, request, target
        self.renames: list[Callable[[str], str | None]] = []
        self.guesses: Guesses | None = None
        self.planned: dict[Key, LayerPlan] = {}
        self.layers: dict[Key, nn.Module] = {}
        self.seen: Counter[str] = Counter()

    @property
    def plan(self) -> Plan | None:
        """With every layer that was built. None if no layer was."""
        return replace(self.given, layers=self.planned) if isinstance(self.given, Plan) else None

    def rename(self, rename: Callable[[str], str | None]) -> None:
        self.renames.append(rename)
        self.guesses = None

    def _guess(self, layer: nn.Module, name: str, checkpoint: Checkpoint) -> LayerPlan:
        self.guesses = self.guesses or Guesses(checkpoint, self.request.architecture, self.renames)
        return plan_layer(self.guesses.describe(layer, name), checkpoint, self.request)

    def method_for(self, layer: nn.Module, name: str, declared: dict[str, Any] | None) -> Any:
        """Our method, one of vLLM's, or what vLLM takes to mean that the layer stays unquantized."""
        if not isinstance(self.given, Plan):
            self.given = self.given(declared)
        checkpoint = self.given.checkpoint
        if not isinstance(layer, WEIGHTED):
            cache = (
                isinstance(layer, Attention | MLAAttention)
                and checkpoint.format
                and checkpoint.format.kv_cache
            )
            return (
                stock_config(cache).get_quant_method(layer, name) if cache and self.target.present else None
            )
        key = name, self.seen[name]
        self.seen[name] += 1
        plan = self.given.layers.get(key) or self._guess(layer, name, checkpoint)
        self.planned[key], self.layers[key] = plan, layer
        if isinstance(plan.scheme, Scheme):
            return self._ours(layer, plan, plan.scheme)
        if plan.scheme:
            return self._delegated(layer, name, plan.scheme)
        if plan.obstacle:
            logger.warning("%s: %s, so it runs at 16 bits", NAME, plan.obstacle.value.format(name))
        return self._plain(layer)

    def _plain(self, layer: nn.Module) -> QuantizeMethodBase | None:
        if isinstance(layer, RoutedExperts) and not self.target.present:
            return PlainExperts(layer.moe_config)
        return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None

    def _ours(self, layer: nn.Module, plan: LayerPlan, scheme: Scheme) -> QuantizeMethodBase:
        config, options = get_current_vllm_config(), self.request.options
        check_card(self.target, scheme.activation.element)
        # CPU mode's platform refuses what its references cannot do.
        check_engine(config, reference=self.target.capability is not None and options.kernels == "reference")
        dummy = config.load_config.load_format == "dummy"
        settings = Settings(
            target=self.target,
            kernels=options.kernels,
            adapts=options.activations is None,
            exact=options.exact_scales,
            batch_invariant=envs.VLLM_BATCH_INVARIANT,
            strict=not dummy,
            unseen=dummy and config.weight_transfer_config is not None,
        )
        if isinstance(layer, RoutedExperts):
            return W4A8MoEMethod(layer, plan.info, scheme, settings)
        return W4A8LinearMethod(plan.info, scheme, settings)

    def _delegated(self, layer: nn.Module, name: str, scheme: Delegated) -> QuantizeMethodBase | None:
        plain_fp8 = scheme.activation and (scheme.weight.element, scheme.activation.element) == (FP8, FP8)
        if self.target.capability is None and not (plain_fp8 and isinstance(layer, LinearBase)):
            raise ValueError(f"{NAME}: {name} is {scheme.describe()}, which needs a GPU")
        vars(layer)["w4a8_delegated"] = scheme
        if not self.target.present:
            known = (
                plain_fp8 and not scheme.blocked
            )  # vLLM's first choices for blocks quantize for themselves
            set_input_quant_key(
                layer, QUANT_KEYS.get(scheme.activation) if known and scheme.activation else None
            )
            return self._plain(layer)
        stock = vars(layer)["quant_config"] = stock_config(scheme)
        return stock.get_quant_method(layer, name)


class SingleLayers:
    """For layers that are built outside any model, as benchmarks do. Each goes by its own config."""

    def rename(self, rename: Callable[[str], str | None]) -> None:
        """There are no tensors to find."""

    def method_for(self, layer: nn.Module, name: str, declared: dict[str, Any] | None) -> Any:
        config = get_current_vllm_config()
        request = Request.of(config, config.model_config, Target.here().has_fp4_cores)
        plan = plan_by_names(Checkpoint(declared), request, "the layer is in no model")
        return Selector(plan, request, Target.here()).method_for(layer, name, declared)


def check_outside_a_build(layer: nn.Module, name: str) -> None:
    """No method of ours may run without the checks of start-up. A head that comes later keeps its floats."""
    if isinstance(layer, LinearBase | RoutedExperts):
        config = get_current_vllm_config_or_none()
        form = config.load_config.load_format if config else None
        if form == "tensorizer":
            form = "tensorizer for a model that vLLM serialized"
        how = f"--load-format {form}" if form not in (None, "auto") else "this model"
        raise ValueError(
            f"{NAME} does not support {how}: {name} is built outside vLLM's loading of a checkpoint"
        )


def stock_config(scheme: StockConfig) -> QuantizationConfig:
    """vLLM's own config for a scheme. Some of those change the dict that they are given."""
    return get_quantization_config(scheme.method).from_config(copy.deepcopy(scheme.config))
