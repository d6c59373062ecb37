"""The `quantization_config` that tells a loader what was quantized, and how."""

import re
from typing import Any

import compressed_tensors
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
from torch import nn

from .grids import Grid, Int4
from .model import Model
from .plan import Step
from .static_inputs import scales_intermediates


def quantization_config(
    model: Model, steps: list[list[Step]], grid: Grid, static: str | None
) -> dict[str, Any]:
    """Without static scales it declares no input quantization, which every back end of vLLM accepts.

    Targets are patterns for the end of a name, because vLLM renames the start in multimodal models.
    """
    stored, leaves = model.architecture.stored, model.architecture.projections
    targets: dict[bool, set[str]] = {}
    ignore, in_bytes = ["lm_head"], set[str]()
    for index, (skeleton, layer) in enumerate(zip(model.skeletons, steps, strict=True)):
        for step in layer:
            tails = {bool(static and step.norm): ""}
            if step.routed:
                apart = static and not scales_intermediates(static)
                parts = {True: leaves[:2], False: leaves[2:]} if apart else {bool(static): leaves}
                tails = {is_static: rf"\.\d+\.({'|'.join(part)})" for is_static, part in parts.items()}
            for is_static, tail in tails.items():
                patterns = {rf"re:.*layers\.\d+\.{re.escape(stored(name))}{tail}$" for name in step.names}
                (in_bytes if step.bits == 8 else targets.setdefault(is_static, set())).update(patterns)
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
    if in_bytes:
        weights = QuantizationArgs(num_bits=8, type="int", strategy="channel")
        scheme = QuantizationScheme(targets=sorted(in_bytes), weights=weights, format=Int4.format)
        groups[f"group_{len(groups)}"] = scheme
    form = grid.format if {group.format for group in groups.values()} == {grid.format} else "mixed-precision"
    config = QuantizationConfig(
        config_groups=groups, format=form, quantization_status="compressed", ignore=ignore
    )
    return config.model_dump(mode="json") | {"version": compressed_tensors.__version__}
