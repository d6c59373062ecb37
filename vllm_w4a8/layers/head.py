"""The head at 8 bits, which halves the bytes that each step reads for its logits.

It is a copy. The 16-bit weight stays, for an embedding that shares it and for new weights.
"""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)

from ..kernels import backends, ops
from ..kernels.quant_types import INT8
from ..kernels.weights.rtn import quantize_8bit
from .byte_gemm import GEMV, SCALED_MM, TERMS, as_terms
from .outliers import LIMITS
from .producers import producers_of_head

_ROWS = 4096  # rounded at once, so that new weights need little memory


class ByteHead(UnquantizedEmbeddingMethod):
    def __init__(self, model: nn.Module, layer: Any, backend: str) -> None:
        self.layer, self.backend = layer, backend
        self.producers = producers_of_head(model, layer.embedding_dim)
        self.values = torch.empty_like(layer.weight, dtype=INT8.dtype)
        self.scales = layer.weight.new_empty((len(layer.weight), 1), dtype=torch.float32)
        self.wide = False  # a final norm has an outlier channel, or none was found
        self.stale = True  # the 16-bit weight may have changed

    def refresh(self) -> None:
        for start in range(0, len(self.values), _ROWS):
            rows = slice(start, start + _ROWS)
            rounded = quantize_8bit(self.layer.weight.data[rows], INT8)
            self.values[rows], self.scales[rows] = rounded.values, rounded.scales
        self.wide = not self.producers.norms or self.producers.outlier().weighted > LIMITS[INT8]
        self.stale = False

    def apply(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if self.stale:
            self.refresh()
        reference = self.backend == backends.REFERENCE.name
        quantize = as_terms if self.wide else ops.quantize
        as_it_is = self.backend == GEMV and not self.wide
        q, scale = (x, None) if as_it_is else quantize(x, INT8.dtype, reference=reference)
        y = SCALED_MM[self.backend](q, scale, self.values, self.scales, None, x.dtype)
        y = y.sum(0) if self.wide else y
        return y if bias is None else y + bias

    def describe(self) -> str:
        inputs = f"16 bits (as {TERMS} terms)" if self.wide else "INT8 (per token)"
        return f"INT8 (per channel) x {inputs} on {self.backend}"


def heads_of(model: nn.Module) -> dict[str, Any]:
    """Some models have none of their own, and take their embedding for it."""
    tables = {name: m for name, m in model.named_modules() if isinstance(m, VocabParallelEmbedding)}
    own = {name: table for name, table in tables.items() if isinstance(table, ParallelLMHead)}
    if own or not any(isinstance(module, LogitsProcessor) for module in model.modules()):
        return own
    return {name: table for name, table in tables.items() if name.endswith("embed_tokens")}


def float_heads(model: nn.Module) -> list[Any]:
    """Those that run at 16 bits."""
    plain = UnquantizedEmbeddingMethod, UnquantizedLinearMethod
    methods = ((head, head.quant_method) for head in heads_of(model).values())
    return [
        head for head, method in methods if isinstance(method, plain) and not isinstance(method, ByteHead)
    ]


def byte_heads(model: nn.Module) -> list[ByteHead]:
    return [head.quant_method for head in heads_of(model).values() if isinstance(head.quant_method, ByteHead)]
