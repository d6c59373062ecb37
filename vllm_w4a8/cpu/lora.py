"""LoRA's products for experts, which vLLM has only as GPU kernels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU

from ..errors import NotInCpuMode


class TorchPunicaWrapper(PunicaWrapperCPU):
    """The first product hands the second its slots' local experts and its tokens' adapters."""

    def add_lora_w13(  # type: ignore[override]
        self,
        y: Tensor,
        x: Tensor,
        a: Sequence[Tensor],
        b: Sequence[Tensor],
        ids: Tensor,
        weights: Tensor,
        expert_map: Tensor | None,
        *unused: Any,
        token_lora_mapping: Tensor | None = None,
        **options: Any,
    ) -> tuple[None, Tensor, None, Tensor]:
        if a[0].shape[-2] != b[0].shape[-1]:
            raise NotInCpuMode("--fully-sharded-loras")
        experts = ids if expert_map is None else torch.where(ids >= 0, expert_map[ids], -1)
        adapters = self.token_lora_indices[: len(x)] if token_lora_mapping is None else token_lora_mapping
        y += _corrections(x[:, None].expand(-1, ids.shape[1], -1), a, b, adapters, experts)
        return None, experts, None, adapters

    def add_lora_w2(  # type: ignore[override]
        self,
        y: Tensor,
        x: Tensor,
        a: Sequence[Tensor],
        b: Sequence[Tensor],
        weights: Tensor,
        order: None,
        experts: Tensor,
        count: None,
        adapters: Tensor,
        *unused: Any,
        **options: Any,
    ) -> None:
        y += _corrections(x.view(*experts.shape, -1), a, b, adapters, experts) * weights[..., None]


def _corrections(
    x: Tensor, a: Sequence[Tensor], b: Sequence[Tensor], adapters: Tensor, experts: Tensor
) -> Tensor:
    """x [tokens, top_k, K] through its adapter's and expert's A and B. Projections lie side by side."""
    out = x.new_zeros(*experts.shape, sum(part.shape[-2] for part in b))
    pairs = torch.stack((adapters[:, None].expand_as(experts), experts), -1)
    for pair in pairs[(pairs >= 0).all(-1)].unique(dim=0):
        slots, index = (pairs == pair).all(-1), tuple(pair.tolist())
        parts = [x[slots] @ first[index].T @ second[index].T for first, second in zip(a, b, strict=True)]
        out[slots] = torch.cat(parts, -1)
    return out
