"""Calibrates and rounds dense linears."""

import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32

from . import gptq
from .grids import Grid, smallest_scale
from .layer import Layer
from .moments import Moments
from .plan import Step
from .results import Result, tally
from .static_inputs import input_scales


def quantize_linears(
    layer: Layer, step: Step, stored: list[str], grid: Grid, static: str | None, result: Result
) -> None:
    """Linears with one input are one matrix. They are left holding the rounded weights.

    `stored` has their names in the checkpoint. Only an input that a norm makes gains from a static scale.
    """
    weights = [layer.module.get_parameter(f"{name}.weight").data for name in step.names]
    weight = torch.cat(weights)[None]
    moments = Moments(1, weight.shape[-1], weight.device)
    for x in layer.inputs_of(step.names[0]):
        moments.add(x.float()[None])
    solution, first = gptq.solve(weight, moments.hessian(), grid), 0
    for name, part in zip(stored, weights, strict=True):
        rows = slice(first, first := first + len(part))
        result.store([name], solution, grid, rows)
        if static and step.norm:
            result.add([name], "input_scale", input_scales(moments.peaks.amax(1), static))
        result.report(name, [tally(moments, part[None], solution, rows)])
        part.copy_(solution.weight[0, rows])


def round_to_bytes(layer: Layer, step: Step, stored: list[str], dtype: torch.dtype, result: Result) -> None:
    """To the nearest INT8, with a scale of this type for each row. They are left holding the result."""
    for name, key in zip(step.names, stored, strict=True):
        weight = layer.module.get_parameter(f"{name}.weight").data
        scales = (weight.float().abs().amax(1, keepdim=True) / 127).clamp(min=smallest_scale(dtype)).to(dtype)
        steps = (weight.float() / scales).round_().clamp_(-127, 127)
        tensors = {"packed": pack_to_int32(steps.to(torch.int8), 8), "scale": scales}
        for leaf, tensor in (tensors | {"shape": torch.tensor(weight.shape)}).items():
            result.add([key], f"weight_{leaf}", tensor[None])
        weight.copy_(steps * scales)
