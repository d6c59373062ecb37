"""What each layer runs. Start-up, reloading and `inspect` all go by this."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from vllm.config import ModelConfig, VllmConfig

from ..architectures import ARCHITECTURES, Architecture
from ..checkpoints.checkpoint import Checkpoint
from ..checkpoints.dequantize import can_dequantize
from ..checkpoints.formats.scaled import Scaled
from ..checkpoints.fp8_source import rounded_from
from ..checkpoints.names import BESIDE_EXPERTS, DOWN, EXPERT, HALVES, Kind, needs_floats
from ..checkpoints.scheme import Delegated, Role, Scheme, TensorSpec
from ..compat.meta import Blueprint
from ..errors import NAME, refuse
from ..kernels.quant_types import FP4, INT4, INT8, QuantType
from ..options import ACTIVATIONS, Options
from .ignored import check_patterns_match, ignore_list, is_ignored
from .layers import Key, LayerInfo, Obstacle, Part, Takes
from .survey import Survey, survey
from .validate import check_has_bias, check_parts

GROUP_SIZE = 64
ATTENTION_BITS = 8

_FLOATS = (TensorSpec("weight", Role.FLOATS),)
_ORDINARY = Architecture()


@dataclass(frozen=True)
class Request:
    """What decides besides the checkpoint and the layer."""

    options: Options
    is_moe: bool = False
    architecture: Architecture = _ORDINARY
    ignore: tuple[str, ...] = ()  # from `--quantization-config`: the layers that are to keep 16 bits
    fp4_cores: bool = False  # the card has tensor cores for FP4

    @classmethod
    def of(cls, config: VllmConfig, model: ModelConfig, fp4_cores: bool) -> "Request":
        architecture = ARCHITECTURES.get(model.hf_text_config.model_type, _ORDINARY)
        return cls(
            Options.parse(config.additional_config), model.is_moe, architecture, ignore_list(model), fp4_cores
        )


@dataclass(frozen=True)
class LayerPlan:
    info: LayerInfo
    scheme: Scheme | Delegated | None  # None: it gets floats, and keeps them
    obstacle: Obstacle | None = None  # why, if it was meant to be ours


@dataclass(frozen=True)
class Plan:
    checkpoint: Checkpoint
    request: Request
    layers: Mapping[Key, LayerPlan]
    elsewhere: frozenset[str] = frozenset()  # the modules that go to parameters outside the layers
    doubt: str | None = None  # why the layers' modules are guessed from their names

    @cached_property
    def dequantized(self) -> frozenset[str]:
        """The quantized modules that must reach the model as floats."""
        checkpoint, wanted = self.checkpoint, set(self.elsewhere)
        for module in filter(needs_floats, checkpoint.modules):  # a loader passes over a tied head, as floats
            if self.doubt or isinstance(checkpoint.scheme_of(module), Scheme):
                wanted.add(module)
        for layer in self.layers.values():
            as_floats = layer.scheme is None or (
                isinstance(layer.scheme, Scheme) and layer.scheme.tensors == _FLOATS
            )
            (wanted.update if as_floats else wanted.difference_update)(layer.info.modules)
        return frozenset(
            module for module in wanted & checkpoint.modules.keys() if checkpoint.scheme_of(module)
        )

    @cached_property
    def read_by_us(self) -> frozenset[str]:
        """Single experts in FP4, or in FP8 for rounding. Some models' loaders rename their scales."""
        return frozenset(
            module
            for layer in self.layers.values()
            if isinstance(scheme := layer.scheme, Scheme) and (scheme.source or scheme.weight.element == FP4)
            for module in (layer.info.modules if layer.info.kind is Kind.EXPERTS else ())
            if module in self.checkpoint.stored and module not in self.checkpoint.stacks.modules
        )

    @cached_property
    def left_whole(self) -> frozenset[str]:
        """The stacks of experts that go to vLLM's own method, as they are stored."""
        theirs = (layer.info for layer in self.layers.values() if isinstance(layer.scheme, Delegated))
        origins = self.checkpoint.origins
        return frozenset(origins[module] for info in theirs for module in info.modules if module in origins)

    @cached_property
    def parts(self) -> Mapping[str, tuple[Key, Part]]:
        """Where each module goes."""
        return {part.module: (key, part) for key, layer in self.layers.items() for part in layer.info.parts}

    @cached_property
    def families(self) -> Mapping[str, Key]:
        """The layers of experts, by what the checkpoint calls them."""
        return {layer.info.family: key for key, layer in self.layers.items() if layer.info.family}


def plan_checkpoint(blueprint: Blueprint, checkpoint: Checkpoint, request: Request) -> Plan:
    return make_plan(survey(blueprint, checkpoint), checkpoint, request)


def plan_by_names(checkpoint: Checkpoint, request: Request, why: str) -> Plan:
    """One whose layers are guessed as they are built."""
    return make_plan(Survey(doubt=why), checkpoint, request)


def make_plan(found: Survey, checkpoint: Checkpoint, request: Request) -> Plan:
    """Raises ValueError for all that the headers show to be wrong."""
    _check_options(request.options, checkpoint)
    layers = {key: plan_layer(info, checkpoint, request) for key, info in found.layers.items()}
    if found.fault:
        # Some loaders make a bias up, so one that is absent is named only where the model went short.
        for info in (layer.info for layer in layers.values() if layer.scheme):
            for module in info.modules if info.kind is not Kind.EXPERTS and info.takes is Takes.ANY else ():
                check_has_bias(info, module, checkpoint)
        raise found.fault
    check_patterns_match(
        request.ignore, [*(name for name, _ in layers), *checkpoint.modules] if layers else []
    )
    plan = Plan(checkpoint, request, layers, found.elsewhere, found.doubt)
    for module in sorted(plan.dequantized):
        if (scheme := checkpoint.scheme_of(module)) and not can_dequantize(scheme):
            refuse(f"{scheme.weight.element} weights in {module}, which vLLM takes only as floats")
    return plan


def _check_options(options: Options, checkpoint: Checkpoint) -> None:
    if options.expert_bits is not None and not checkpoint.has_fp8_experts:
        raise ValueError(f"{NAME}: option 'expert_bits' is for checkpoints whose routed experts are FP8")
    rounds = not checkpoint.format or _rounds_fp8(checkpoint, options) or options.attention_bits == 4
    if options.group_size is not None and not rounds:
        raise ValueError(
            f"{NAME}: option 'group_size' is for weights that are rounded on load; this checkpoint fixes it"
        )


def _rounds_fp8(checkpoint: Checkpoint, options: Options) -> bool:
    return checkpoint.has_fp8_experts and options.expert_bits != 8


def plan_layer(info: LayerInfo, checkpoint: Checkpoint, request: Request) -> LayerPlan:
    if not info.parts:
        return LayerPlan(info, None)
    if is_ignored(info, checkpoint, request.ignore):
        plan = LayerPlan(info, None)
    else:
        plan = _as_stored(info, checkpoint, request) if checkpoint.format else _of_floats(info, request)
    if info.kind is Kind.EXPERTS and plan.obstacle is Obstacle.COPIED:
        refuse(f"experts that vLLM's loader for this model copies straight into place, as in {info.name}")
    if isinstance(plan.scheme, Scheme) or (info.kind is Kind.EXPERTS and info.obstacle is None):
        check_parts(info, checkpoint, plan.scheme)
    return plan


def _of_floats(info: LayerInfo, request: Request) -> LayerPlan:
    """INT4 where most of the weights are, and more bits where rounding costs the most accuracy."""
    if info.kind is Kind.EXPERTS or (info.kind is Kind.MLP and not request.is_moe):
        return _rounded(info, 4, request.options)
    # An error in linear attention stays in its state, so that is rounded only on request.
    usual = 16 if info.kind is Kind.LINEAR_ATTENTION else ATTENTION_BITS
    return _beside_experts(info, usual, request.options)


def _beside_experts(info: LayerInfo, usual: int, options: Options) -> LayerPlan:
    return _rounded(info, (options.attention_bits or usual) if info.kind in BESIDE_EXPERTS else 16, options)


def _rounded(info: LayerInfo, bits: int, options: Options) -> LayerPlan:
    if info.takes is not Takes.ANY or bits == 16:
        return LayerPlan(info, None)
    if info.obstacle in (Obstacle.COPIED, Obstacle.STACKED):
        return LayerPlan(info, None, info.obstacle)
    element = ACTIVATIONS[options.activations or "int8"]
    weight = QuantType.grouped(INT4, options.group_size or GROUP_SIZE) if bits == 4 else QuantType(element)
    return LayerPlan(info, Scheme(_FLOATS, weight, QuantType(element)))


def _as_stored(info: LayerInfo, checkpoint: Checkpoint, request: Request) -> LayerPlan:
    found = {module: checkpoint.scheme_of(module) for module in info.modules}
    quantized = {module: scheme for module, scheme in found.items() if scheme}
    if not quantized:
        return _beside_experts(info, 16, request.options)
    agreed, first = _agreed(found, info.kind), next(iter(quantized))
    decodable = all(module in checkpoint.modules and can_dequantize(s) for module, s in quantized.items())
    if isinstance(agreed, Delegated):
        if info.kind is Kind.EXPERTS and not info.obstacle and _rounds_fp8(checkpoint, request.options):
            return LayerPlan(info, _from_fp8(first, agreed, checkpoint, request.options))
        if decodable and (info.takes is Takes.FLOATS or agreed.fault):
            return LayerPlan(info, None, Obstacle.NO_KERNEL if info.takes is Takes.ANY else None)
        if decodable and _is_plain_int8(agreed) and request.options.attention_bits in (None, 8):
            # Its floats round to the same bytes, but for a few that are off by one.
            rounded = _beside_experts(info, 8, request.options)
            if rounded.scheme:
                return rounded
        if agreed.fault:
            refuse(f"{agreed.fault} in {first}", "Quantize it to 4 bits, or to 8 with sym and no desc_act.")
        return LayerPlan(info, agreed)
    if agreed is None:
        if not decodable:
            other = next(module for module, scheme in found.items() if scheme != found[first])
            refuse(f"different schemes for {first} and {other}, which vLLM runs as one layer")
        return LayerPlan(info, None, Obstacle.MIXED if info.takes is Takes.ANY else None)
    if info.takes is not Takes.ANY:
        return LayerPlan(info, None)
    if agreed.stock and request.fp4_cores and request.options.activations is None:
        return LayerPlan(info, replace(agreed.stock, for_this_card=True))
    moved = {spec.name for spec in agreed.tensors if spec.kept and spec.has_rows and not spec.is_scalar}
    harmless = info.obstacle is Obstacle.REORDERED and moved == set(request.architecture.reorders_packed)
    if info.obstacle and not harmless:
        return LayerPlan(info, None, info.obstacle)
    return LayerPlan(info, _with_options(agreed, request.options))


def _is_plain_int8(stored: Delegated) -> bool:
    """With a scale for each channel and 16-bit inputs, as the quantizer's `--attention-bits 8` writes it."""
    return stored.unpack == Scaled(QuantType(INT8)) and stored.activation is None


def _from_fp8(module: str, stored: Delegated, checkpoint: Checkpoint, options: Options) -> Scheme:
    """Only the model's loader knows which way a stack lies, so that gets floats."""
    weight = QuantType.grouped(INT4, options.group_size or GROUP_SIZE)
    if (expert := EXPERT.fullmatch(module)) and expert["number"] and expert["projection"] not in HALVES:
        scheme = rounded_from(stored, checkpoint.modules.get(module, {}), weight)
    else:
        scheme = Scheme(_FLOATS, weight)
    return _with_options(scheme, options)


def _agreed(found: Mapping[str, Scheme | Delegated | None], kind: Kind) -> Scheme | Delegated | None:
    """The scheme that a layer's parts share. Experts' down projections need share only the input type."""
    downs = [scheme for module, scheme in found.items() if module.endswith(DOWN) and kind is Kind.EXPERTS]
    others = [scheme for module, scheme in found.items() if not (downs and module.endswith(DOWN))] or downs
    first, down = others[0], (downs or others)[0]
    if any(scheme != first for scheme in others) or any(scheme != down for scheme in downs):
        return None
    if first == down:
        return first
    if not (isinstance(first, Scheme) and isinstance(down, Scheme)):
        return None
    mixed = replace(first, down=down, input_fault=first.input_fault or down.input_fault)
    return mixed if first.activation.element == down.activation.element else None


def _with_options(scheme: Scheme, options: Options) -> Scheme:
    if options.activations is None:
        if scheme.input_fault:
            refuse(scheme.input_fault, 'Set the option "activations" to run per-token INT8 or FP8 instead.')
        return scheme
    element = ACTIVATIONS[options.activations]
    # Scales calibrated for one type say little about another, so an override makes them dynamic.
    return scheme if element == scheme.activation.element else scheme.per_token(element)
