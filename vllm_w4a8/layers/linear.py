"""Linear layers with 4-bit or 8-bit weights and 8-bit activations."""

from collections.abc import Callable, Collection
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fusion.quant_activation import QuantizedActivation, as_quantized_activation
from vllm.model_executor.layers.linear import (
    LinearMethodBase,
    RowParallelLinear,
)
from vllm.model_executor.model_loader.reload.layerwise import initialize_online_processing

from ..compat.internals import forbid_weight_shortcut, make_adaptable, set_input_quant_key
from ..errors import NAME
from ..kernels import ops, reference
from ..kernels.weights import ByteWeight, InputMap
from ..kernels.weights.rtn import quantize_8bit
from ..loading.linear import load_projection
from ..loading.shard import Columns, Loaded, Staging, set_parameter
from .base import W4A8Method, kernel_weight
from .byte_gemm import GEMV, SCALED_MM, TERMS, as_terms
from .outliers import row_sizes
from .quant_activation import NormedActivation, attached

_PREFIX = "weight_"


class W4A8LinearMethod(W4A8Method, LinearMethodBase):
    row_sizes: Tensor | None = None  # if it `measures`
    gemm_quantizes = False

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        self.place_rows: Callable[..., None] = extra_weight_attrs["weight_loader"]
        self.n = sum(output_partition_sizes)
        start = layer.tp_rank * input_size_per_partition if input_size_per_partition < input_size else 0
        columns = Columns(start, input_size_per_partition, input_size)
        names = {slot: part.module for part in self.info.parts for slot in part.slots}
        parts = {slot: names.get(slot, self.info.name) for slot in self.info.sizes}
        self.stagings[""] = staging = Staging(
            self.info.name, "", self.scheme, columns, parts, self.settings.strict
        )
        loader = MethodType(load_projection, layer)
        part_rows = output_partition_sizes if len(parts) > 1 else [sum(output_partition_sizes)]
        staging.create(layer, [], part_rows, params_dtype, loader)
        self.advertise(layer)
        make_adaptable(layer)
        if self.uses_meta_device:
            initialize_online_processing(layer)

    def advertise(self, layer: nn.Module) -> None:
        super().advertise(layer)
        # Given a key, vLLM feeds a down projection from CUDA kernels of its own.
        if self.reference and isinstance(layer, RowParallelLinear):
            set_input_quant_key(layer, None)

    def take(self, layer: nn.Module, prefix: str) -> Loaded:
        loaded = super().take(layer, prefix)
        if self.measures and not isinstance(layer, RowParallelLinear):
            self.row_sizes = row_sizes(loaded.weight).flatten().cpu()
        return loaded

    def build(self, layer: nn.Module) -> None:
        loaded = self.loaded(layer, "")
        if isinstance(weight := loaded.weight, ByteWeight):
            if weight.values.dtype != self.scheme.weight.element.dtype:  # rounded before it was given FP8
                again = quantize_8bit(weight.values, self.scheme.weight.element)
                weight = ByteWeight(again.values, again.scales * weight.scales)
            set_parameter(layer, "weight_values", weight.values)
            set_parameter(layer, "weight_channel_scales", weight.scales)
            self.scaled_mm = SCALED_MM[self.backends()[0]]
            self.gemm_quantizes = self.backends()[0] == GEMV
        else:
            self.prepare(layer, _PREFIX, weight)
        self.keep_inputs(layer, loaded.inputs.shared())
        forbid_weight_shortcut(layer)
        if loaded.input_scales is not None:  # fused parts share one input; the widest range clips none
            set_parameter(layer, "input_scale", loaded.input_scales.amax().reshape(1))

    def backends(self) -> list[str]:
        return super().backends() or [
            self.settings.target.byte_backend(self.scheme.weight.element, self.settings.kernels)
        ]

    def foresee(self, layer: nn.Module, leaves: Collection[str]) -> list[str]:
        k, weight, reorders = self.stagings[""].foresee()
        if weight.element.bits == 4:
            self._foresee_format(_PREFIX, 1, self.n, k, weight)
        return self._foresee_inputs(layer, reorders, leaves)

    @property
    def packed_bytes(self) -> int:
        return super().packed_bytes or self.n * (self.stagings[""].columns.count + torch.float32.itemsize)

    def describe(self) -> str:
        if self.wide:
            return f"{self.scheme.weight.name} x 16 bits (as {TERMS} terms) on {self.backends()[0]}"
        return super().describe()

    def apply(self, layer: Any, x: Tensor | QuantizedActivation, bias: Tensor | None = None) -> Tensor:
        if self.wide:
            assert isinstance(x, Tensor)
            if self.maps_inputs:
                x = reference.mapped(x, InputMap(layer.input_order, layer.input_factors)).to(x.dtype)
            terms = as_terms(x, self.scheme.activation.element.dtype, self.reference)
            y = self._gemm(layer, *terms, x.dtype, None).sum(0)
            return y if bias is None else y + bias
        return self._gemm(layer, *self._quantized(layer, x), bias)

    def _gemm(
        self, layer: Any, q: Tensor, scale: Tensor | None, dtype: torch.dtype, bias: Tensor | None
    ) -> Tensor:
        if self.formats:
            assert scale is not None
            return ops.linear(q, scale, kernel_weight(layer, _PREFIX, self.formats[_PREFIX]), bias, dtype)
        return self.scaled_mm(q, scale, layer.weight_values, layer.weight_channel_scales, bias, dtype)

    def _quantized(self, layer: Any, x: Any) -> tuple[Tensor, Tensor | None, torch.dtype]:
        assert self.key is not None
        ready = as_quantized_activation(x, self.key)
        if ready is not None and self.maps_inputs and not isinstance(ready, NormedActivation):
            raise ValueError(f"{NAME}: {self.info.name} got an input quantized without its scale or order")
        if ready is None and not self.scheme.activation.static and not self.maps_inputs:
            shared = attached(x)  # a shared expert's input, quantized for the routed experts
            ready = shared if shared is not None and shared.quant_key == self.key else None
        if ready is not None:
            return ready.data, ready.scale, ready.orig_dtype
        if self.gemm_quantizes and not (self.scheme.activation.static or self.maps_inputs):
            return x, None, x.dtype
        static_scale = layer.input_scale if self.scheme.activation.static else None
        inputs = InputMap(layer.input_order, layer.input_factors) if self.maps_inputs else None
        dtype = self.scheme.activation.element.dtype
        q, scale = ops.quantize(x, dtype, static_scale, reference=self.reference, input_map=inputs)
        return q, scale, x.dtype
