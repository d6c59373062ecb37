"""Makes decoder layers call `rms_norm_input_quant`, by replacing `forward` on their norm instances.

A linear that is the only reader gets the QuantizedActivation in place of a tensor. Where other code reads the
norm's output too, as a MoE block's does, that gets the tensor and the QuantizedActivation goes round it.
Before an unquantized linear, a norm takes the same kernel without its quantization.
"""

from collections.abc import Sequence
from enum import Enum
from types import MethodType
from typing import Any

from torch import Tensor, nn
from vllm.config import CompilationMode, VllmConfig
from vllm.model_executor.layers.fused_moe import MoERunner
from vllm.model_executor.layers.fusion.quant_activation import get_input_quant_key
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import UnquantizedLinearMethod

from ..architectures import ATTENTION_NORM, HOISTS, NORMS, Hoist, Readers
from ..kernels import ops
from ..layers.quant_activation import NormedActivation, expose_stock_key
from ..options import Options
from .bypass import Bypass, can_bypass
from .next_norm import expect_next_norm
from .norm_quant import has_kernel, hoistable_key, rms_norm_input_quant
from .router import hoist_router

# A decoder layer with one of these set gathers tokens from other ranks between its first norm and attention.
_SEQUENCE_PARALLEL = ("use_sequence_parallel_moe", "use_attn_reduce_scatter_for_moe")


class Unhoisted(Enum):
    """Why a norm does not quantize. The values are for the summary."""

    OFF = "switched off"
    LORA = "LoRA adapters read unquantized inputs"
    COMPILED_ALL_REDUCE = 'vLLM fuses the all-reduce into them; "hoist": true takes them over'
    ALL_REDUCE = "vLLM fuses the all-reduce into them"
    SEQUENCE_PARALLEL = "sequence parallelism moves tokens after the norm"
    UNQUANTIZED = "those before unquantized layers run in the same kernel, without quantizing"
    FLOATS = "the others feed layers that take floats, or reorder or scale them expert by expert"
    MOVED = "the layers that they feed are not where the plugin expects them"
    UNKNOWN = "the architecture is not one that the plugin hoists"


class _Edge:
    """Where a norm's output goes. A plain object, so that the consumer does not become the norm's child."""

    def __init__(self, consumers: Sequence[nn.Module], alone: bool) -> None:
        self.consumer, *self.others = consumers
        direct = alone and not isinstance(self.consumer, MoERunner)
        self.bypasses = [] if direct else [Bypass(consumer) for consumer in consumers]


def _row_of(layer: nn.Module) -> Hoist | None:
    return HOISTS.get(f"{type(layer).__module__}.{type(layer).__name__}")


def hoist_norms(model: nn.Module, config: VllmConfig, options: Options) -> None:
    """Fuse every norm that can be with its consumer's quantization. `norms_of` gives the outcome."""
    for layer in model.modules():
        if (row := _row_of(layer)) is None:
            continue
        reason = engine_reason(config, options)
        if row.fuses_all_reduce and config.parallel_config.tensor_parallel_size > 1:
            reason = reason or Unhoisted.ALL_REDUCE
        for name, places in row.norms.items():
            if (norm := getattr(layer, name)) is not None and "w4a8_unhoisted" not in vars(norm):
                vars(norm)["w4a8_unhoisted"] = reason or _hoist(layer, name, places, options)


def engine_reason(config: VllmConfig, options: Options) -> Unhoisted | None:
    """What keeps every norm from being hoisted."""
    if options.hoist is False:
        return Unhoisted.OFF
    compilation = config.compilation_config
    fused = compilation.pass_config.fuse_allreduce_rms and compilation.mode == CompilationMode.VLLM_COMPILE
    if fused and config.parallel_config.tensor_parallel_size > 1 and options.hoist is None:
        return Unhoisted.COMPILED_ALL_REDUCE
    return Unhoisted.LORA if config.lora_config else None


def _hoist(layer: nn.Module, name: str, places: Sequence[Readers], options: Options) -> Unhoisted | None:
    children: dict[str, Any] = dict(layer.named_modules(remove_duplicate=False))
    norm = children[name]
    if getattr(norm, "reduce_inputs", False):
        return Unhoisted.ALL_REDUCE
    if name == ATTENTION_NORM and any(getattr(layer, flag, False) for flag in _SEQUENCE_PARALLEL):
        return Unhoisted.SEQUENCE_PARALLEL
    readers = next((place for place in places if all(path in children for path in place.paths)), None)
    if readers is None:
        return Unhoisted.MOVED
    first, *others = (children[path] for path in readers.paths)
    for consumer in first, *others:
        expose_stock_key(consumer)
    if has_kernel(norm) and _is_unquantized(first):
        norm.w4a8_reference = options.kernels == "reference"
        _replace_forward(norm)
        return Unhoisted.UNQUANTIZED
    if hoistable_key(norm, first) is None or (isinstance(first, MoERunner) and not can_bypass(first)):
        return Unhoisted.FLOATS
    alike = [other for other in others if _quantize_alike(norm, first, other)]
    norm.w4a8_edge = _Edge([first, *alike], readers.alone)
    if isinstance(first, MoERunner):
        hoist_router(first, children.get(readers.router) if readers.router else None)
        expect_next_norm(first)
    _replace_forward(norm)
    return None


def _is_unquantized(layer: Any) -> bool:
    plain = isinstance(getattr(layer, "quant_method", None), UnquantizedLinearMethod)
    return plain and get_input_quant_key(layer) is None


def _replace_forward(norm: Any) -> None:
    norm.forward = MethodType(_hoisted_forward, norm)
    if hasattr(norm, "forward_fused"):
        norm.forward_fused = MethodType(_hoisted_forward_fused, norm)


def _quantize_alike(norm: nn.Module, first: Any, other: Any) -> bool:
    key = hoistable_key(norm, first)
    if key is None or key != hoistable_key(norm, other):
        return False
    for name in ("input_factors", "input_scale") if key.scale.static else ("input_factors",):
        mine, theirs = getattr(first, name, None), getattr(other, name, None)
        if mine is not theirs and (mine is None or theirs is None or not mine.equal(theirs)):
            return False
    return True


def unlike_consumers(model: nn.Module) -> str | None:
    """A norm that quantizes once for several layers, which new weights have given different scales."""
    for name, norm in model.named_modules():
        edge = getattr(norm, "w4a8_edge", None)
        if edge and not all(_quantize_alike(norm, edge.consumer, other) for other in edge.others):
            return name
    return None


def norms_of(model: nn.Module) -> dict[str, Unhoisted | None]:
    """The norms before attention, an MLP or experts, each with the reason if it is not hoisted."""
    modules, found = dict(model.named_modules()), {}
    for name, norm in modules.items():
        unknown = name.endswith(NORMS) and not _row_of(modules[name.rpartition(".")[0]])
        if unknown or "w4a8_unhoisted" in vars(norm):
            found[name] = vars(norm).get("w4a8_unhoisted", Unhoisted.UNKNOWN)
    return found


def edges_of(model: nn.Module) -> dict[str, list[str]]:
    """The layers that each hoisted norm quantizes for."""
    names = {module: name for name, module in model.named_modules()}
    edges = ((name, getattr(norm, "w4a8_edge", None)) for norm, name in names.items())
    return {name: [names[layer] for layer in (edge.consumer, *edge.others)] for name, edge in edges if edge}


def _produce(norm: Any, x: Tensor, residual: Tensor | None) -> tuple[Any, Tensor]:
    if (edge := getattr(norm, "w4a8_edge", None)) is None:
        given = norm.weight, norm.variance_epsilon, not isinstance(norm, RMSNorm)
        normed, added = ops.rms_norm(x, residual, *given, reference=norm.w4a8_reference or not x.is_cuda)
        return normed, x if added is None else added
    output, total = rms_norm_input_quant(norm, x, residual, edge.consumer, len(edge.bypasses) > 0)
    if not edge.bypasses or not isinstance(output, NormedActivation):
        return output, total
    for bypass in edge.bypasses:
        bypass.pending = output
    return output.unquantized, total


def _hoisted_forward(norm: Any, x: Tensor, residual: Tensor | None = None) -> Any:
    output, total = _produce(norm, x, residual)
    return output if residual is None else (output, total)


def _hoisted_forward_fused(norm: Any, x: Tensor, residual: Tensor | None, linear: Any, **unused: Any) -> Any:
    """Qwen3.5's decoder layers on CUDA call this, and expect (quantized, unquantized, residual)."""
    output, total = _produce(norm, x, residual)
    return (output, None, total) if isinstance(output, NormedActivation) else (None, output, total)
