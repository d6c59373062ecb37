"""Makes decoder layers call `rms_norm_input_quant`, by replacing `forward` on their norm instances.

A linear that is the only reader gets the QuantizedActivation in place of a tensor. Where other code reads the
norm's output too, as a MoE block's does, that gets the tensor and the QuantizedActivation goes round it.
"""

from collections.abc import Sequence
from types import MethodType
from typing import Any

from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe import MoERunner

from ..activations import NormedActivation, expose_stock_key
from .moe_op import Bypass, can_bypass
from .norm_quant import hoistable_key, rms_norm_input_quant

_NORMS = ("input_layernorm", "post_attention_layernorm")
_NATIVE, _TRANSFORMERS = "vllm.model_executor.models", "transformers.models"

# Where a norm's consumer may be; the first that a layer has counts. A path says that nothing else reads the
# norm's output but its shape, or a router. A tuple of paths says that other code may.
_QKV, _GATE_UP = ("self_attn.qkv_proj",), ("mlp.gate_up_proj",)
_MOE = ("mlp.experts", *_GATE_UP)
_HYBRID = (*_QKV, ("linear_attn.in_proj_qkvz",))
_LATENT = (
    *_QKV,
    ("self_attn.fused_qkv_a_proj",),
    ("self_attn.q_a_proj", "self_attn.kv_a_proj_with_mqa"),
    ("self_attn.q_proj", "self_attn.kv_a_proj_with_mqa"),
)
Places = Sequence[str | tuple[str, ...]]

# Decoder layer class -> the places for each of _NORMS. Subclasses do not inherit a row.
ARCHITECTURES: dict[str, tuple[Places, Places]] = {
    f"{_TRANSFORMERS}.llama.modeling_llama.LlamaDecoderLayer": (_QKV, _GATE_UP),
    f"{_TRANSFORMERS}.olmoe.modeling_olmoe.OlmoeDecoderLayer": (_QKV, _MOE),
    f"{_TRANSFORMERS}.qwen2_moe.modeling_qwen2_moe.Qwen2MoeDecoderLayer": (_QKV, _MOE),
    f"{_NATIVE}.qwen3.Qwen3DecoderLayer": (_QKV, _GATE_UP),
    f"{_NATIVE}.qwen3_moe.Qwen3MoeDecoderLayer": (_QKV, _MOE),
    f"{_NATIVE}.qwen3_next.Qwen3NextDecoderLayer": (_HYBRID, _MOE),
    f"{_NATIVE}.qwen3_5.Qwen3_5DecoderLayer": (_HYBRID, _MOE),
    "vllm.models.qwen3_5.nvidia.model.Qwen3_5DecoderLayer": (_HYBRID, _MOE),
    f"{_NATIVE}.deepseek_v2.DeepseekV2DecoderLayer": (_LATENT, _MOE),
    f"{_NATIVE}.glm4_moe.Glm4MoeDecoderLayer": (_QKV, _MOE),
    f"{_NATIVE}.mixtral.MixtralDecoderLayer": (_QKV, ("block_sparse_moe.experts",)),
    f"{_NATIVE}.granitemoe.GraniteMoeDecoderLayer": (_QKV, ("block_sparse_moe.experts",)),
}
# A decoder layer with one of these set gathers tokens from other ranks between its first norm and attention.
_SEQUENCE_PARALLEL = ("use_sequence_parallel_moe", "use_attn_reduce_scatter_for_moe")


class _LinearBypass:
    """As `Bypass`, for a linear."""

    def __init__(self, linear: Any) -> None:
        self.pending: NormedActivation | None = None
        linear.w4a8_bypass = self
        linear.forward = MethodType(_bypassed_forward, linear)


def _bypassed_forward(linear: Any, x: Any) -> Any:
    normed, linear.w4a8_bypass.pending = linear.w4a8_bypass.pending, None
    return type(linear).forward(linear, normed if normed is not None and x is normed.unquantized else x)


class _Edge:
    """Where a norm's output goes. A plain object, so that the consumer does not become the norm's child."""

    def __init__(self, consumers: Sequence[nn.Module], only_reader: bool) -> None:
        self.consumer, *self.others = consumers
        self.bypasses: list[Bypass | _LinearBypass] = []
        if isinstance(self.consumer, MoERunner):
            self.bypasses = [Bypass(self.consumer)]
        elif not only_reader:
            self.bypasses = [_LinearBypass(linear) for linear in consumers]


def hoist_norms(model: nn.Module) -> str | None:
    """Fuse every norm that can be with its consumer's quantization. Returns why any are not."""
    reasons: list[str | None] = []
    for layer in model.modules():
        if row := ARCHITECTURES.get(f"{type(layer).__module__}.{type(layer).__name__}"):
            reasons += [_hoist(layer, name, places) for name, places in zip(_NORMS, row, strict=True)]
    if not reasons:
        return "the architecture is not one that the plugin hoists"
    return "; ".join(dict.fromkeys(filter(None, reasons))) or None


def _hoist(layer: nn.Module, name: str, places: Places) -> str | None:
    children: dict[str, Any] = dict(layer.named_modules(remove_duplicate=False))
    norm = children[name]
    if _is_hoisted(norm):
        return None
    if getattr(norm, "reduce_inputs", False):
        return "vLLM fuses the all-reduce into them"
    if name == _NORMS[0] and any(getattr(layer, flag, False) for flag in _SEQUENCE_PARALLEL):
        return "sequence parallelism moves tokens after the norm"
    for place in places:
        paths = (place,) if isinstance(place, str) else place
        if all(path in children for path in paths):
            first, *others = (children[path] for path in paths)
            for consumer in first, *others:
                expose_stock_key(consumer)
            if hoistable_key(norm, first) is None or (isinstance(first, MoERunner) and not can_bypass(first)):
                break
            alike = [other for other in others if _quantize_alike(norm, first, other)]
            norm.w4a8_edge = _Edge([first, *alike], only_reader=isinstance(place, str))
            norm.forward = MethodType(_hoisted_forward, norm)
            if hasattr(norm, "forward_fused"):
                norm.forward_fused = MethodType(_hoisted_forward_fused, norm)
            return None
    return "the others feed layers that take floats, or reorder or scale them expert by expert"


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


def count_norms(model: nn.Module) -> tuple[int, int]:
    """How many norms precede attention, an MLP or experts, and how many of them are hoisted."""
    norms = [module for name, module in model.named_modules() if name.endswith(_NORMS)]
    return len(norms), sum(map(_is_hoisted, norms))


def _is_hoisted(norm: nn.Module) -> bool:
    return hasattr(norm, "w4a8_edge")


def _produce(norm: Any, x: Tensor, residual: Tensor | None) -> tuple[Any, Tensor]:
    edge = norm.w4a8_edge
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
