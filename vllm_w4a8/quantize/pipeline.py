"""One run of the quantizer, from the source checkpoint to the output folder."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from .. import __version__
from ..architectures import NAMINGS
from ..checkpoints import smoothing
from ..generation import prompts
from .description import quantization_config
from .devices import choose_device, computing_on
from .experts import Problem, quantize_experts
from .grids import Grid, Int4, NvFp4, ShiftedInt4
from .layer import Layer
from .linears import quantize_linears, round_to_bytes
from .model import Model
from .moments import peaks_of
from .output import as_json, undo_interrupted_swap, workspace
from .plan import Step, plan
from .results import Result
from .sequences import Calibration
from .settings import CHATS, CHOICES, Settings
from .source import Source
from .static_inputs import smooth_norm
from .structure import unfit
from .target import CONFIG, Target

_TOTALS = ("experts_without_tokens", "thin_experts", "failed_factorizations")
_STATE_FORMAT = 3  # of what OUT.partial holds


@torch.no_grad()
def run(
    name: str,
    out: str,
    data: str | tuple[str, ...],
    settings: Settings,
    device: str | None,
    overwrite: bool,
    progress: bool,
) -> dict[str, Any]:
    """`data` names the calibration data, or holds the arguments of the engine that writes it."""
    place, source = choose_device(device), Source(name)
    target = Target(Path(out).resolve(), source, data if isinstance(data, str) else None, overwrite)
    undo_interrupted_swap(target.out)
    target.changes()  # a refusal should not come hours in
    model = Model(source, place)
    steps = plan(model.skeletons, settings.layers == "all", settings.attention_bits)
    _check_steps(model, steps, settings)
    is_moe = any(step.routed for layer in steps for step in layer)
    calibration, sequences = Calibration(model, settings, is_moe), None
    if isinstance(data, str):
        if settings.seed:
            raise ValueError(
                "--seed is for the chats that the model writes, and with --calibration it writes none"
            )
        sequences = calibration.read(data)
    else:
        calibration.check_can_write()
    grid = _choose_grid(model, steps, settings)
    config = quantization_config(model, steps, grid, settings.static_inputs)
    copied = list(model.outside_layers().values())
    shards = len(steps) + len(copied)
    facts: dict[str, Any] = {
        "settings": asdict(settings) | {"group_size": grid.group_size, "columns": list(settings.columns)},
        "device": "cpu" if place.type == "cpu" else torch.cuda.get_device_name(place),
        "versions": {"vllm-w4a8": __version__} | {lib: version(lib) for lib in ("torch", "transformers")},
    }
    files = [(shard.name, shard.stat().st_size, shard.stat().st_mtime_ns) for shard in source.shards]
    identity = facts | {"model": [source.config, files], "format": _STATE_FORMAT}
    identity["calibration"] = sequences.digest() if sequences else prompts.digest(prompts.CALIBRATION)

    with workspace(target.out, identity, overwrite) as work:
        if not sequences and not work.chats.exists():
            work.clear()  # any saved layers saw other chats
        sequences = sequences or calibration.write(work.chats, tuple(data), progress)
        facts["settings"]["samples"] = len(sequences.windows)
        facts |= {"calibration_sha256": sequences.digest(), "first_tokens": len(sequences.firsts)}
        hidden = model.embed(sequences.windows, sequences.firsts).repeat(2 if is_moe else 1, 1, 1)
        done = work.restore(hidden, shards)
        left = range(len(done), len(steps))
        label = "Resuming" if done else "Quantizing"
        for index in tqdm(left, label, len(steps), initial=len(done), unit="layer", disable=not progress):
            with computing_on(place):
                result = _quantize_layer(model, index, hidden, steps[index], grid, settings.static_inputs)
            work.save_shard(index, shards, result.tensors)
            done.append({"modules": result.modules, "smoothing": result.smoothing})
            work.save_state(hidden, done)
            del result
        for index, keys in enumerate(copied, len(steps)):
            work.save_shard(index, shards, dict(source.read(keys)))
        modules = [module for layer in done for module in layer["modules"]]
        totals = {key: sum(module.get(key, 0) for module in modules) for key in _TOTALS}
        report = facts | {"columns_used": sequences.columns, "totals": totals, "modules": modules}
        texts = {CONFIG: as_json(source.config | {"quantization_config": config})}
        if work.chats.exists():
            texts[CHATS] = work.chats.read_text(encoding="utf-8")
        if any(factors := [layer["smoothing"] for layer in done]):
            texts[smoothing.FILE] = smoothing.Smoothing(source.name, factors).dumps()
        return work.finish(target, shards, texts, report)


def _check_steps(model: Model, steps: list[list[Step]], settings: Settings) -> None:
    if not any(step.bits == 4 for layer in steps for step in layer):
        unfit(model.kind, "no MLP or experts were found in their layers")
    if settings.static_inputs == "int8" and model.kind not in NAMINGS:
        raise ValueError(
            f"--static-inputs int8 rescales norms and all that read them, which are known only for "
            f"{', '.join(NAMINGS)}, and not for {model.kind!r}. Use fp8."
        )


def _quantize_layer(
    model: Model, index: int, hidden: Tensor, steps: list[Step], grid: Grid, static: str | None
) -> Result:
    """The layer's whole shard. `hidden` advances: [0] in the rounded model, [1] in the original MoE."""
    layer, prefix, architecture = model.load(index, hidden[0]), model.prefix(index), model.architecture
    for unquantized in hidden[1:]:
        layer.advance(unquantized)
    total, smoothed, replaced = Result(), [], set()
    for step in steps:
        if static == "int8" and step.bits == 4 and step.norm and step.norm not in total.smoothing:
            peaks = torch.stack([peaks_of(x) for x in layer.inputs_of(step.names[0])]).amax(0)
            factors, changed = smooth_norm(
                layer.module, step.norm, peaks, architecture.norm_offset, model.stored_dtype
            )
            total.smoothing[step.norm] = factors.tolist()
            smoothed += changed
        stored = [prefix + architecture.stored(name) for name in step.names]
        if step.routed:
            with _experts_problem(model.kind, layer, step.names[0], hidden[1]) as problem:
                quantize_experts(problem, stored[0], architecture.projections, grid, static, total)
        elif step.bits == 8:
            round_to_bytes(layer, step, stored, model.stored_dtype, total)
        else:
            quantize_linears(layer, step, stored, grid, static, total)
        for name in step.names:
            leaves = dict(layer.module.get_submodule(name).named_parameters()).keys() - {"bias"}
            replaced |= {key for leaf in leaves for key in model.keys(index, f"{name}.{leaf}")}
    if not any(step.routed for step in steps):
        layer.advance()
    if not torch.stack(hidden.aminmax()).isfinite().all():
        raise ValueError(f"layer {index} gives NaN or infinity in {hidden.dtype} on the calibration data")

    kept = dict(
        model.source.read(k for k in model.source.files if k.startswith(prefix) and k not in replaced)
    )
    for name in smoothed:
        if (key := model.keys(index, name)[0]) in kept:
            kept[key] = layer.module.get_parameter(name).to("cpu", kept[key].dtype)
    total.tensors |= kept
    return total


@contextmanager
def _experts_problem(kind: str, layer: Layer, name: str, states: Tensor) -> Iterator[Problem]:
    """Once it is solved, the layer's tokens are its output.

    Experts that add to that output aim at the unquantized model's `states`. Others, such as those with a norm
    after them, aim at their own unquantized output.
    """
    experts = layer.module.get_submodule(name)
    if kind in NAMINGS or layer.adds_its_experts(name):
        yield Problem(experts, layer.advance_without(name), layer.hidden, states, states)
        return
    calls, wanted = layer.run_experts(name) or unfit(kind, "their experts do more than two products")
    yield Problem(experts, calls, output := torch.zeros_like(wanted), wanted, states)
    layer.advance_with(name, output)


def _choose_grid(model: Model, steps: list[list[Step]], settings: Settings) -> Grid:
    """By default, INT4 with zero points in groups of 64, or of 32 if only those divide every row."""
    widths = {
        parameter.shape[-1]
        for skeleton, layer in zip(model.skeletons, steps, strict=True)
        for step in layer
        if step.bits == 4
        for parameter in skeleton.get_submodule(step.names[0]).parameters()
        if parameter.ndim > 1
    }
    if settings.weights == "nvfp4":
        if uneven := sorted(width for width in widths if width % NvFp4.group_size):
            raise ValueError(f"NVFP4 needs a multiple of 16 input channels, and this model has {uneven[0]}")
        return NvFp4()
    whole = [size for size in CHOICES["group_size"] if not any(width % size for width in widths)]
    size = settings.group_size or (32 if whole == [32] else 64)
    if size not in whole:
        warnings.warn(
            f"groups of {size} do not divide rows of {sorted(widths)}. This plugin serves the partial "
            "last group, but compressed-tensors does not decompress it.",
            stacklevel=1,
        )
    return (Int4 if settings.symmetric else ShiftedInt4)(size, model.stored_dtype)
