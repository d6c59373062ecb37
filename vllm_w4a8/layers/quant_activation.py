"""Our side of vLLM's `QuantizedActivation` contract."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.fusion.quant_activation import QuantizedActivation, expose_input_quant_key
from vllm.model_executor.layers.quantization.utils.quant_utils import (
    QuantKey,
    kFp8Dynamic128Sym,
    kFp8DynamicTokenSym,
    kFp8StaticTensorSym,
    kInt8DynamicTokenSym,
    kInt8StaticTensorSym,
)

from ..kernels.quant_types import BLOCK_FP8_INPUT, FP8, INT8, PER_TENSOR, QuantType

QUANT_KEYS: dict[QuantType, QuantKey] = {
    QuantType(INT8): kInt8DynamicTokenSym,
    QuantType(INT8, PER_TENSOR): kInt8StaticTensorSym,
    QuantType(FP8): kFp8DynamicTokenSym,
    QuantType(FP8, PER_TENSOR): kFp8StaticTensorSym,
    BLOCK_FP8_INPUT: kFp8Dynamic128Sym,  # only vLLM's own linears take this
}


@dataclass(slots=True)
class NormedActivation(QuantizedActivation):
    """A norm's output. It has no other part of a tensor's interface, so a stray reader fails loudly."""

    unquantized: Tensor | None  # kept only for a router
    router_logits: Tensor | None = None  # from a norm that routes, and valid up to `ops.max_routed_tokens`

    @property
    def shape(self) -> torch.Size:
        """Attention modules read this before they call their projection."""
        return self.orig_shape


def expose_stock_key(linear: Any) -> None:
    """vLLM's `fp8` method advertises its kernel's key only for block scales, though others take one too."""
    kernel = getattr(getattr(linear, "quant_method", None), "fp8_linear", None)
    if hasattr(kernel, "input_quant_key") and not envs.VLLM_BATCH_INVARIANT:
        expose_input_quant_key(linear, kernel)


def attach(x: Tensor, activation: QuantizedActivation) -> Tensor:
    """A view of `x` that carries its quantized copy through code that takes only tensors.

    Any op on the view drops the copy, so it cannot go stale. This is for use inside opaque ops.
    """
    view = x.view(x.shape)
    view.w4a8_quantized = activation  # type: ignore[attr-defined]
    return view


def attached(x: Tensor) -> QuantizedActivation | None:
    return None if torch.compiler.is_compiling() else getattr(x, "w4a8_quantized", None)
