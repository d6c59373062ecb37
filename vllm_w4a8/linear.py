"""Linear layers with INT4 or 8-bit weights and 8-bit activations."""

from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fusion.quant_activation import QuantizedActivation, as_quantized_activation
from vllm.model_executor.layers.linear import (
    LinearMethodBase,
    MergedColumnParallelLinear,
    QKVParallelLinear,
    RowParallelLinear,
)
from vllm.model_executor.model_loader.reload.layerwise import initialize_online_processing
from vllm.platforms import current_platform

from .activations import NormedActivation, attached
from .checkpoints.scheme import Int8Weight
from .kernels import ops, reference
from .kernels.variants import InputMap
from .method import W4A8Method
from .options import NAME
from .staging import Columns, Staging, check_staged, kernel_weight, set_parameter
from .vllm_internals import cutlass_scaled_mm, forbid_weight_shortcut, make_adaptable, set_input_quant_key

_PREFIX = "weight_"


class W4A8LinearMethod(W4A8Method, LinearMethodBase):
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
        self.stored_rows = _stored_rows(layer, self.site.name, output_size)
        self.weight_count = sum(output_partition_sizes) * input_size_per_partition
        start = layer.tp_rank * input_size_per_partition if input_size_per_partition < input_size else 0
        columns = Columns(start, input_size_per_partition, input_size)
        names = self.site.parts
        if len(names) != len(self.stored_rows):  # fused on disk too
            names = (self.site.name,) * len(self.stored_rows)
        parts = dict(zip(self.stored_rows, names, strict=True))
        self.stagings[""] = staging = Staging(self.site.name, "", self.scheme, columns, parts, self.strict)
        loader = MethodType(_load, layer)
        part_rows = output_partition_sizes if len(parts) > 1 else [sum(output_partition_sizes)]
        staging.create(layer, [], part_rows, params_dtype, loader)
        # Given a key, vLLM feeds a down projection from CUDA kernels of its own.
        if not (self.reference and isinstance(layer, RowParallelLinear)):
            set_input_quant_key(layer, self.key)
        make_adaptable(layer)
        if self.uses_meta_device:
            initialize_online_processing(layer)

    def build(self, layer: nn.Module) -> None:
        loaded = self.stagings[""].take(layer)
        if isinstance(loaded.weight, Int8Weight):
            set_parameter(layer, "weight_values", loaded.weight.values)
            set_parameter(layer, "weight_channel_scales", loaded.weight.scales)
            self.scaled_mm = _SCALED_MM[self.backends()[0]]
        else:
            self.prepare(layer, _PREFIX, loaded.weight)
        self.keep_inputs(layer, loaded.inputs.shared())
        forbid_weight_shortcut(layer)
        if loaded.input_scales is not None:  # fused parts share one input; the widest range clips none
            set_parameter(layer, "input_scale", loaded.input_scales.amax().reshape(1))

    def backends(self) -> list[str]:
        return super().backends() or [_byte_backend(self.scheme.activation_dtype, self.reference)]

    def apply(self, layer: Any, x: Tensor | QuantizedActivation, bias: Tensor | None = None) -> Tensor:
        q, scale, dtype = self._quantized(layer, x)
        if self.scheme.weight_bits == 4:
            return ops.linear(q, scale, kernel_weight(layer, _PREFIX, self.formats[_PREFIX]), bias, dtype)
        return self.scaled_mm(q, scale, layer.weight_values, layer.weight_channel_scales, bias, dtype)

    def _quantized(self, layer: Any, x: Any) -> tuple[Tensor, Tensor, torch.dtype]:
        ready = as_quantized_activation(x, self.key)
        if ready is not None and self.maps_inputs and not isinstance(ready, NormedActivation):
            raise ValueError(f"{NAME}: {self.site.name} got an input quantized without its scale or order")
        if ready is None and not self.scheme.static_input and not self.maps_inputs:
            twin = attached(x)  # a shared expert's input, quantized for the routed experts
            ready = twin if twin is not None and twin.quant_key == self.key else None
        if ready is not None:
            return ready.data, ready.scale, ready.orig_dtype
        static_scale = layer.input_scale if self.scheme.static_input else None
        inputs = InputMap(layer.input_order, layer.input_factors) if self.maps_inputs else None
        q, scale = ops.quantize(x, self.scheme.activation_dtype, static_scale, self.reference, inputs)
        return q, scale, x.dtype


def _stored_rows(layer: nn.Module, name: str, output_size: int) -> dict[Any, int]:
    """The rows that each stacked projection has in the checkpoint, by vLLM's shard id."""
    rows: dict[Any, int] = {None: output_size}
    if isinstance(layer, QKVParallelLinear):
        rows = {
            "q": layer.total_num_heads * layer.head_size,
            "k": layer.total_num_kv_heads * layer.head_size,
            "v": layer.total_num_kv_heads * layer.v_head_size,
        }
    elif isinstance(layer, MergedColumnParallelLinear):
        rows = dict(enumerate(layer.output_sizes))
    if tuple(rows) != tuple(getattr(layer, "shard_ids", (None,))):
        raise ValueError(f"{NAME} does not know how {name}, a {type(layer).__name__}, stacks its projections")
    return rows


def _load(layer: Any, param: Any, loaded_weight: Tensor, loaded_shard_id: Any = None) -> None:
    """The weight loader. We decode and cut the columns; vLLM cuts and stacks the rows."""
    method, stored = layer.quant_method, param.stored
    check_staged(param, method.site.name)
    every_part = list(method.stored_rows)
    if loaded_shard_id is None:
        parts = every_part
    else:
        parts = list(loaded_shard_id) if isinstance(loaded_shard_id, tuple) else [loaded_shard_id]
    rows = sum(method.stored_rows[part] for part in parts)
    tensor = method.stagings[""].receive(stored, loaded_weight, rows, parts)
    if stored.kept and not stored.has_rows:
        for part in parts:
            param.data[every_part.index(part)].copy_(tensor)
    elif stored.kept:
        method.place_rows(param, tensor, *(() if loaded_shard_id is None else (loaded_shard_id,)))


def _byte_backend(dtype: torch.dtype, use_reference: bool) -> str:
    """What multiplies 8-bit weights."""
    if use_reference:
        return "reference"
    cutlass_lacks_it = dtype == torch.int8 and current_platform.has_device_capability(100)
    return "triton" if cutlass_lacks_it else "cutlass"


def _cutlass_scaled_mm(
    q: Tensor, scale: Tensor, values: Tensor, channel_scales: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    return cutlass_scaled_mm(q, values.t(), scale.view(-1, 1), channel_scales, dtype, bias)


def _triton_scaled_mm(
    q: Tensor, scale: Tensor, values: Tensor, channel_scales: Tensor, bias: Tensor | None, dtype: Any
) -> Tensor:
    from vllm.model_executor.layers.quantization.compressed_tensors.triton_scaled_mm import triton_scaled_mm

    y = triton_scaled_mm(q.view(-1, q.shape[-1]), values.t(), scale.view(-1, 1), channel_scales, dtype, bias)
    return y.view(*q.shape[:-1], values.shape[0])


# Opaque, so that a compiled model keeps the reference's arithmetic.
torch.library.custom_op("w4a8::reference_scaled_mm", reference.scaled_mm, mutates_args=()).register_fake(
    lambda q, scale, values, channel_scales, bias, dtype: q.new_empty(
        (*q.shape[:-1], len(values)), dtype=dtype
    )
)

_SCALED_MM: dict[str, Callable[..., Tensor]] = {
    "cutlass": _cutlass_scaled_mm,
    "triton": _triton_scaled_mm,
    "reference": torch.ops.w4a8.reference_scaled_mm,
}
