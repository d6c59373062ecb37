"""Recognizes a model's shared expert as one that our kernels compute, by its layers and by what it does."""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.linear import (
    MergedColumnParallelLinear,
    ReplicatedLinear,
    RowParallelLinear,
    UnquantizedLinearMethod,
)

from ..compat.internals import overridden
from ..kernels.moe import SharedExpert, SharedFormat, SharedOutput
from ..kernels.quant_types import QuantType
from .linear import W4A8LinearMethod

_PROBE_SIZE = 100.0  # of the values that a module is tried on: beyond any model's clamp
_PROBE_ROWS = 1, 260  # its code may depend on the batch


@dataclass(frozen=True)
class SharedMLP:
    """The layers of a module that computes sigmoid(gate(x)) * down(activation(gate_up(x)))."""

    gate_up: Any
    activation: Any
    down: Any
    gate: Any = None

    @classmethod
    def of(cls, module: nn.Module, hidden: int, dtype: torch.dtype) -> "SharedMLP | None":
        """None if the module has other layers, or if its own code does anything else."""
        leaves = [leaf for leaf in module.modules() if next(leaf.children(), None) is None]
        kinds = MergedColumnParallelLinear, SiluAndMul, RowParallelLinear, ReplicatedLinear
        found = [[leaf for leaf in leaves if type(leaf) is kind] for kind in kinds]
        if [len(alike) for alike in found] != [1, 1, 1, len(leaves) - 3] or len(leaves) > 4:
            return None
        mlp = cls(*(leaf for alike in found for leaf in alike))
        tries = (mlp._describes(module, hidden, rows, dtype) for rows in _PROBE_ROWS)
        return mlp if mlp._is_plain(hidden) and all(tries) else None

    @property
    def width(self) -> int:
        return self.down.input_size_per_partition

    def _is_plain(self, hidden: int) -> bool:
        """Its sizes fit, and it has no bias and no exchange with other ranks."""
        gate_up, down, gate = self.gate_up, self.down, self.gate
        return (
            (gate_up.input_size, *gate_up.output_partition_sizes) == (hidden, self.width, self.width)
            and down.output_size == hidden
            and (gate is None or (gate.input_size, gate.output_size) == (hidden, 1))
            and all(linear is None or linear.bias is None for linear in (gate_up, down, gate))
            and not (down.tp_size > 1 and (gate_up.gather_output or down.reduce_results))
            and down.input_is_parallel
        )

    def _describes(self, module: nn.Module, hidden: int, rows: int, dtype: torch.dtype) -> bool:
        """Each layer answers with random values and notes what it was given, so no weight plays a part."""
        generator, given = torch.Generator().manual_seed(0), {}
        x, wide, narrow, y, logit = (
            _PROBE_SIZE * torch.randn(rows, n, generator=generator, device="cpu", dtype=dtype)
            for n in (hidden, 2 * self.width, self.width, hidden, 1)
        )
        logit /= _PROBE_SIZE
        steps = {self.gate_up: (x, wide), self.activation: (wide, narrow), self.down: (narrow, y)}
        steps |= {} if self.gate is None else {self.gate: (x, logit)}

        def answer(layer: nn.Module, rows: Tensor) -> Any:
            given[layer] = rows.clone()
            output = steps[layer][1].clone()
            return (output, None) if getattr(layer, "return_bias", False) else output

        with ExitStack() as stack:
            for layer in steps:
                stack.enter_context(
                    overridden(layer, forward=partial(answer, layer), requires_unquantized_input=True)
                )
            try:
                result = module(x.clone())
            except Exception:  # its code needs more than these layers, so it is not that formula
                return False
        pairs = [(given.get(layer), rows) for layer, (rows, _) in steps.items()]
        pairs.append((result, y if self.gate is None else logit.sigmoid() * y))
        return all(isinstance(found, Tensor) and found.equal(wanted) for found, wanted in pairs)

    def format(self, dtype: torch.dtype, activation: QuantType) -> SharedFormat | None:
        """None unless both projections have the model's type, or 8 bits and these per-token activations."""
        if self.gate is not None and not _in_floats(self.gate, dtype):
            return None
        if all(_in_floats(linear, dtype) for linear in (self.gate_up, self.down)):
            return SharedFormat(self.width, 8 * dtype.itemsize)
        if all(_in_bytes(linear, activation) for linear in (self.gate_up, self.down)):
            return SharedFormat(self.width, 8)
        return None

    def output(self, x: Tensor, routed_scale: float) -> SharedOutput:
        """From vLLM's layers, but for the product with the gate."""
        values = _applied(self.down, self.activation(_applied(self.gate_up, x)))
        gates = None if self.gate is None else _applied(self.gate, x).sigmoid()
        return SharedOutput(values=values, gates=gates, routed_scale=routed_scale)

    def expert(self, unquantized: Tensor | None, routed_scale: float) -> SharedExpert:
        """Looked up for each call, because vLLM may swap a layer's parameters."""
        gate_up, down = self.gate_up, self.down
        quantized = isinstance(down.quant_method, W4A8LinearMethod)
        return SharedExpert(
            gate_up=gate_up.weight_values if quantized else gate_up.weight,
            down=down.weight_values if quantized else down.weight,
            gate_up_scales=gate_up.weight_channel_scales if quantized else None,
            down_scales=down.weight_channel_scales if quantized else None,
            gate=None if self.gate is None else self.gate.weight,
            unquantized=unquantized,
            routed_scale=routed_scale,
        )


def _applied(linear: Any, x: Tensor) -> Tensor:
    return linear(x)[0] if linear.return_bias else linear(x)


def _in_floats(linear: Any, dtype: torch.dtype) -> bool:
    if type(linear.quant_method) is not UnquantizedLinearMethod:
        return False
    shape = sum(linear.output_partition_sizes), getattr(linear, "input_size_per_partition", linear.input_size)
    return (linear.weight.shape, linear.weight.dtype) == (shape, dtype) and linear.weight.is_contiguous()


def _in_bytes(linear: Any, activation: QuantType) -> bool:
    method = linear.quant_method
    if not isinstance(method, W4A8LinearMethod) or method.wide or method.maps_inputs or activation.static:
        return False
    return (method.scheme.weight.element, method.scheme.activation) == (activation.element, activation)
