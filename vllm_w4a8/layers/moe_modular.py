"""Our experts as a step of vLLM's modular kernel."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe import modular_kernel as mk
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.experts.lora_context import MoELoRAContext
from vllm.model_executor.layers.fused_moe.experts.lora_experts_mixin import LoRAExpertsMixin
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceNoOP

from ..compat.internals import ModularExperts
from ..kernels.moe import TopK
from ..kernels.utils import ceil_div
from .lora import expert_adapter

if TYPE_CHECKING:
    from .moe import W4A8MoEMethod


class W4A8Experts(LoRAExpertsMixin, ModularExperts):
    """The step between vLLM's dispatch and its combine."""

    def __init__(self, method: "W4A8MoEMethod", layer: RoutedExperts, config: FusedMoEQuantConfig) -> None:
        super().__init__(method.moe, config)
        self.method, self.layer = method, layer

    def set_lora_context(self, ctx: MoELoRAContext) -> None:
        self.method.lora = ctx

    @staticmethod
    def activation_format() -> mk.FusedMoEActivationFormat:
        """A row whose ids are all -1 may hold anything, as DeepEP v2's padding does."""
        return mk.FusedMoEActivationFormat.PaddedStandard

    @property
    def expects_unquantized_inputs(self) -> bool:
        """The dispatch then leaves the input alone, and its quantized copy with it."""
        return True

    def finalize_weight_and_reduce_impl(self) -> mk.TopKWeightAndReduce:
        return TopKWeightAndReduceNoOP()

    def moe_problem_size(self, a1: Tensor, w1: Tensor, w2: Tensor, topk_ids: Tensor) -> Any:
        form = self.method.weights(self.layer)[0].format
        return form.experts, len(a1), form.n, a1.shape[1], topk_ids.shape[1]

    def workspace_shapes(self, M: int, N: int, K: int, *args: Any, **kwargs: Any) -> Any:
        """The scratch goes in the second workspace, because the first may hold the output."""
        scratch = self.method.scratch_bytes(M)
        return (0,), (ceil_div(scratch, self.moe_config.in_dtype.itemsize),), (M, K)

    def apply(  # type: ignore[override]  # vLLM passes every argument by name
        self,
        output: Tensor,
        hidden_states: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        expert_map: Tensor | None,
        workspace2: Tensor,
        **unused: Any,
    ) -> None:
        scratch = workspace2.view(torch.uint8) if workspace2.numel() else None
        routing, lora = TopK(topk_ids, topk_weights), self.method.lora
        adapter = None
        if lora is not None:
            adapter = expert_adapter(self, lora, self.layer, hidden_states, routing, expert_map)
        self.method.run(self.layer, hidden_states, routing, output, expert_map, scratch, adapter)
