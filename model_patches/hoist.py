"""Makes decoder layers call `rms_norm_input_quant`, by replacing `forward` on their norm instances.

A linear gets the QuantizedActivation in place of a tensor. A MoE block gets the unquantized tensor, for its
router, while the QuantizedActivation goes round it to the experts (see `moe_op`).
"""

from types import MethodType
from typing import Any

from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe import MoERunner

from ..activations import NormedActivation
from .moe_op import Bypass, can_bypass
from .norm_quant import hoistable_key, rms_norm_input_quant

_NORMS = ("input_layernorm", "post_attention_layernorm")
_QKV, _GATE_UP = ("self_attn.qkv_proj",), ("mlp.gate_up_proj",)
_NATIVE, _TRANSFORMERS = "vllm.model_executor.models", "transformers.models"

# Decoder layer class -> for each of _NORMS, where its consumer may be. A class belongs here only if nothing
# else reads the norm's output but its shape, or a router. Subclasses do not inherit a row.
ARCHITECTURES = {
    f"{_TRANSFORMERS}.llama.modeling_llama.LlamaDecoderLayer": (_QKV, _GATE_UP),
    f"{_TRANSFORMERS}.olmoe.modeling_olmoe.OlmoeDecoderLayer": (_QKV, ("mlp.experts",)),
    f"{_NATIVE}.qwen3.Qwen3DecoderLayer": (_QKV, _GATE_UP),
    f"{_NATIVE}.qwen3_moe.Qwen3MoeDecoderLayer": (_QKV, ("mlp.experts", *_GATE_UP)),
    f"{_NATIVE}.mixtral.MixtralDecoderLayer": (_QKV, ("block_sparse_moe.experts",)),
    f"{_NATIVE}.granitemoe.GraniteMoeDecoderLayer": (_QKV, ("block_sparse_moe.experts",)),
}


class _Edge:
    """Where a norm's output goes. A plain object, so that the consumer does not become the norm's child."""

    def __init__(self, consumer: nn.Module) -> None:
        self.consumer = consumer
        self.bypass = Bypass(consumer) if isinstance(consumer, MoERunner) else None


def hoist_norms(model: nn.Module) -> int:
    """Fuse every norm that can be with its consumer's quantization. Returns how many are."""
    for layer in model.modules():
        row = ARCHITECTURES.get(f"{type(layer).__module__}.{type(layer).__name__}")
        if row is None:
            continue
        children: dict[str, Any] = dict(layer.named_modules(remove_duplicate=False))
        for name, paths in zip(_NORMS, row, strict=True):
            norm = children[name]
            consumer = next((children[path] for path in paths if path in children), None)
            if consumer is None or _is_hoisted(norm) or hoistable_key(norm, consumer) is None:
                continue
            if not isinstance(consumer, MoERunner) or can_bypass(consumer):
                norm.w4a8_edge = _Edge(consumer)
                norm.forward = MethodType(_hoisted_forward, norm)
    return count_norms(model)[1]


def count_norms(model: nn.Module) -> tuple[int, int]:
    """How many norms precede attention, an MLP or experts, and how many of them are hoisted."""
    norms = [module for name, module in model.named_modules() if name.endswith(_NORMS)]
    return len(norms), sum(map(_is_hoisted, norms))


def _is_hoisted(norm: nn.Module) -> bool:
    return hasattr(norm, "w4a8_edge")


def _hoisted_forward(norm: Any, x: Tensor, residual: Tensor | None = None) -> Any:
    edge = norm.w4a8_edge
    output: Any
    output, total = rms_norm_input_quant(norm, x, residual, edge.consumer)
    if edge.bypass is not None and isinstance(output, NormedActivation):
        edge.bypass.pending = output
        output = output.unquantized
    return output if residual is None else (output, total)
