"""Paged causal attention on PyTorch's `scaled_dot_product_attention`."""

from typing import Any

import torch
import torch.nn.functional as F
from vllm.utils.math_utils import cdiv
from vllm.v1.attention.backend import AttentionType, MultipleOf
from vllm.v1.attention.backends.cpu_attn import (
    CPUAttentionBackend,
    CPUAttentionBackendImpl,
    CPUAttentionMetadata,
)

from ..errors import NotInCpuMode
from ..kernels.reference import quantize
from . import FP8_CACHES, will_run


class TorchAttentionBackend(CPUAttentionBackend):
    """vLLM's CPU back end, at any head size."""

    @staticmethod
    def get_impl_cls() -> type["TorchAttention"]:
        return TorchAttention

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return []

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[int | MultipleOf]:
        return [MultipleOf(16)]


class TorchAttention(CPUAttentionBackendImpl):
    """The cache is `[blocks, kv_heads, block_size, 2 * head_size]`: a token's key, then its value.

    In FP8 it holds them over the layer's scales, which are for all heads or for each. Queries stay floats.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not will_run.get():
            return
        if self.attn_type != AttentionType.DECODER:
            raise NotInCpuMode("encoder attention")
        if self.alibi_slopes is not None:
            raise NotInCpuMode("ALiBi")
        if self.logits_soft_cap:
            raise NotInCpuMode("a soft cap on attention logits")

    def do_kv_cache_update(
        self,
        layer: torch.nn.Module,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
    ) -> None:
        (tokens,) = (slot_mapping >= 0).nonzero(as_tuple=True)
        slots, block_size = slot_mapping[tokens], kv_cache.shape[2]
        pairs = torch.cat([key, value], dim=-1)[tokens]
        if self.kv_cache_dtype in FP8_CACHES:
            pairs = quantize(pairs, torch.float8_e4m3fn, self._scales(layer))[0].view(kv_cache.dtype)
        kv_cache[slots // block_size, :, slots % block_size] = pairs

    def _scales(self, layer: Any) -> torch.Tensor:
        """`[kv_heads or 1, 2 * head_size]`"""
        return torch.cat(
            [s.reshape(-1, 1).expand(-1, self.head_size) for s in layer.w4a8_cache_scales], dim=-1
        )

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: CPUAttentionMetadata | None,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise NotInCpuMode("quantization fused into attention")
        if attn_metadata is None:  # a warm-up run
            return output.zero_()
        if not attn_metadata.causal:
            raise NotInCpuMode("non-causal attention")
        starts = attn_metadata.query_start_loc.tolist()
        for request, length in enumerate(attn_metadata.seq_lens.tolist()):
            rows = slice(starts[request], starts[request + 1])
            if rows.start < rows.stop:
                blocks = attn_metadata.block_table[request]
                output[rows] = self._attend(layer, query[rows], kv_cache, blocks, length)
        return output

    def _attend(
        self, layer: Any, query: torch.Tensor, kv_cache: torch.Tensor, blocks: torch.Tensor, length: int
    ) -> torch.Tensor:
        """Attention for `query`, `[tokens, heads, head_size]`: the last of a request's `length` tokens."""
        first_query, block_size = length - len(query), kv_cache.shape[2]
        windowed = 0 < self.sliding_window < length
        # Blocks that have left the window may belong to another request by now.
        first_key = max(0, first_query - self.sliding_window + 1) if windowed else 0
        first_block, skipped = divmod(first_key, block_size)
        cached = kv_cache.index_select(0, blocks[first_block : cdiv(length, block_size)]).transpose(0, 1)
        if self.kv_cache_dtype in FP8_CACHES:
            cached = cached.view(torch.float8_e4m3fn).float() * self._scales(layer)[:, None, None]
        cached = cached.to(torch.float32, memory_format=torch.contiguous_format).flatten(1, 2)
        key, value = cached[None, :, skipped : skipped + length - first_key].chunk(2, dim=-1)

        mask = None
        if self.sinks is not None or (len(query) > 1 and (first_query > 0 or windowed)):
            distance = torch.arange(first_query, length)[:, None] - torch.arange(first_key, length)
            mask = (distance >= 0) & (distance < (self.sliding_window if windowed else length))
        if self.sinks is not None and mask is not None:  # one more key, with a learned logit and no value
            key, value = (F.pad(part, (0, 0, 0, 1)) for part in (key, value))
            logits = torch.where(mask, 0.0, -torch.inf).expand(len(self.sinks), -1, -1)
            mask = torch.cat((logits, self.sinks.float().view(-1, 1, 1).expand(-1, len(query), 1)), -1)
        attended = F.scaled_dot_product_attention(
            query.float().transpose(0, 1)[None],
            key,
            value,
            mask,
            is_causal=mask is None and len(query) > 1,
            scale=self.scale,
            enable_gqa=True,
        )
        return attended[0].transpose(0, 1)
