"""CPU mode's linears in block FP8, which vLLM otherwise leaves to compiled kernels."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.quantization.utils.quant_utils import QuantKey, kFp8Dynamic128Sym

from ..kernels import reference
from .releases import BlockFp8Kernel


class TorchBlockFp8(BlockFp8Kernel):
    """Like CUTLASS's kernel, it takes an input that a norm has quantized."""

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, None]:
        return True, None

    def input_quant_key(self) -> QuantKey | None:
        return kFp8Dynamic128Sym if self.config.activation_quant_key == kFp8Dynamic128Sym else None

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        """The weights stay as the checkpoint has them."""

    def apply_block_scaled_mm(self, A: Tensor, B: Tensor, As: Tensor, Bs: Tensor, **unused: Any) -> Tensor:
        rows, columns = self.config.weight_quant_key.scale.group_shape
        scales = Bs.float().repeat_interleave(rows, 0)[: len(B)]
        x, weight = reference.widened(A, As, columns), reference.widened(B, scales, columns)
        return (x @ weight.T).to(self.config.out_dtype)
