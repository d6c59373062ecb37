"""The `quantization_config` that tells a loader what was quantized, and how."""

import re
from typing import Any

import compressed_tensors
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
from torch import nn

from .grids import Grid
from .model import Model
from .plan import Step


def quantization_config(
    model: Model, steps: list[list[Step]], grid: Grid, static: str | None
) -> dict[str, Any]:
    """Without static scales it declares no input quantization, which every back end of vLLM accepts.

    Targets are patterns for the end of a name, because vLLM renames the start in multimodal models.
    """
    stored, leaves = model.architecture.stored, "|".join(model.architecture.projections)
    targets: dict[bool, set[str]] = {}
    ignore = ["lm_head"]
    for index, (skeleton, layer) in enumerate(zip(model.skeletons, steps, strict=True)):
        for step in layer:
            tail = rf"\.\d+\.({leaves})" if step.routed else ""
            patterns = {rf"re:.*layers\.\d+\.{re.escape(stored(name))}{tail}$" for name in step.names}
            targets.setdefault(bool(static and step.norm), set()).update(patterns)
        chosen = {name for step in layer for name in step.names}
        linears = (name for name, module in skeleton.named_modules() if isinstance(module, nn.Linear))
        ignore += [model.prefix(index) + stored(name) for name in linears if name not in chosen]
    ignore += [f"re:{re.escape(prefix)}.*" for prefix in sorted(model.outside_layers()) if prefix]

    inputs = QuantizationArgs(num_bits=8, type="int" if static == "int8" else "float", strategy="tensor")
    groups = {
        f"group_{number}": QuantizationScheme(
            targets=sorted(patterns),
            weights=grid.arguments(),
            input_activations=inputs if is_static else None,
            format=grid.format,
        )
        for number, (is_static, patterns) in enumerate(sorted(targets.items()))
    }
    config = QuantizationConfig(
        config_groups=groups, format=grid.format, quantization_status="compressed", ignore=ignore
    )
    return config.model_dump(mode="json") | {"version": compressed_tensors.__version__}
