"""One run of the quantizer, from the source checkpoint to the output folder."""

import hashlib
import warnings
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm
from transformers import AutoTokenizer

from .. import __version__
from ..architectures import NAMINGS
from ..checkpoints import smoothing
from .calibration import first_tokens, windows_of
from .corpus import Corpus
from .description import quantization_config
from .devices import choose_device, computing_on
from .experts import quantize_experts
from .grids import Grid, Int4, NvFp4
from .linears import quantize_linears
from .model import Model
from .moments import peaks_of
from .output import as_json, undo_interrupted_swap, workspace
from .plan import Step, plan
from .results import Result
from .settings import CHOICES, Settings
from .source import Source
from .static_inputs import smooth_norm
from .structure import unfit
from .target import CONFIG, Target

_TOTALS = ("experts_without_tokens", "thin_experts", "failed_factorizations")
_STATE_FORMAT = 2  # of what OUT.partial holds


@torch.no_grad()
def run(
    name: str,
    out: str,
    calibration: str,
    settings: Settings,
    device: str | None,
    overwrite: bool,
    progress: bool,
) -> dict[str, Any]:
    place, source = choose_device(device), Source(name)
    target = Target(Path(out).resolve(), source, calibration, overwrite)
    undo_interrupted_swap(target.out)
    target.changes()  # a refusal should not come hours in
    model = Model(source, place)
    steps = plan(model.skeletons, settings.layers == "all")
    _check_steps(model, steps, settings)
    is_moe = any(step.routed for layer in steps for step in layer)
    windows, firsts, columns = _sequences(model, calibration, settings, is_moe)
    grid = _choose_grid(model, steps, settings)
    config = quantization_config(model, steps, grid, settings.static_inputs)
    copied = list(model.outside_layers().values())
    shards = len(steps) + len(copied)
    facts = {
        "settings": asdict(settings)
        | {"samples": len(windows), "group_size": grid.group_size, "columns": list(settings.columns)},
        "calibration_sha256": hashlib.sha256(windows.numpy().tobytes()).hexdigest(),
        "first_tokens": len(firsts),
        "device": "cpu" if place.type == "cpu" else torch.cuda.get_device_name(place),
        "versions": {"vllm-w4a8": __version__} | {lib: version(lib) for lib in ("torch", "transformers")},
    }
    files = [(shard.name, shard.stat().st_size, shard.stat().st_mtime_ns) for shard in source.shards]
    identity = facts | {"model": [source.config, files], "format": _STATE_FORMAT}

    with workspace(target.out, identity, overwrite) as work:
        hidden = model.embed(windows, firsts).repeat(2 if is_moe else 1, 1, 1)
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
        report = facts | {"columns_used": columns, "totals": totals, "modules": modules}
        texts = {CONFIG: as_json(source.config | {"quantization_config": config})}
        if any(factors := [layer["smoothing"] for layer in done]):
            texts[smoothing.FILE] = smoothing.Smoothing(source.name, factors).dumps()
        return work.finish(target, shards, texts, report)


def _check_steps(model: Model, steps: list[list[Step]], settings: Settings) -> None:
    if not any(steps):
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
        if static == "int8" and step.norm and step.norm not in total.smoothing:
            peaks = torch.stack([peaks_of(x) for x in layer.inputs_of(step.names[0])]).amax(0)
            factors, changed = smooth_norm(
                layer.module, step.norm, peaks, architecture.norm_offset, model.stored_dtype
            )
            total.smoothing[step.norm] = factors.tolist()
            smoothed += changed
        stored = [prefix + architecture.stored(name) for name in step.names]
        if step.routed:
            if model.kind not in NAMINGS and not layer.adds_its_experts(step.names[0]):
                unfit(model.kind, "their experts' gated output is not simply added to the layer's")
            quantize_experts(
                layer, step.names[0], hidden[1], stored[0], architecture.projections, grid, static, total
            )
        else:
            quantize_linears(layer, step, stored, grid, static, total)
        for leaf in ("gate_up_proj", "down_proj") if step.routed else ("weight",):
            replaced |= {key for name in step.names for key in model.keys(index, f"{name}.{leaf}")}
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


def _sequences(
    model: Model, calibration: str, settings: Settings, is_moe: bool
) -> tuple[Tensor, Tensor, list[str]]:
    """The windows, for a MoE model the tokens that also run as prompts of their own, and the columns read."""
    if settings.length > (longest := model.config.max_position_embeddings):
        raise ValueError(f"the model takes {longest} tokens at most, so --length cannot be {settings.length}")
    folder = model.source.folder
    if not any(path.name.startswith(("tokenizer", "vocab")) for path in folder.iterdir()):
        raise FileNotFoundError(f"{folder} has no tokenizer")
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    corpus = Corpus(calibration, tokenizer, settings.columns, settings.split)
    windows = windows_of(corpus, settings.samples, settings.length)
    return windows, first_tokens(windows, tokenizer) if is_moe else windows[:0, :1], corpus.columns_used()


def _choose_grid(model: Model, steps: list[list[Step]], settings: Settings) -> Grid:
    """By default, INT4 in the largest groups that divide every row."""
    widths = {
        parameter.shape[-1]
        for skeleton, layer in zip(model.skeletons, steps, strict=True)
        for step in layer
        for parameter in skeleton.get_submodule(step.names[0]).parameters()
        if parameter.ndim > 1
    }
    if settings.weights == "nvfp4":
        if uneven := sorted(width for width in widths if width % NvFp4.group_size):
            raise ValueError(f"NVFP4 needs a multiple of 16 input channels, and this model has {uneven[0]}")
        return NvFp4()
    whole = [size for size in CHOICES["group_size"] if not any(width % size for width in widths)]
    size = settings.group_size or max(whole or CHOICES["group_size"])
    if size not in whole:
        warnings.warn(
            f"groups of {size} do not divide rows of {sorted(widths)}. This plugin serves the partial "
            "last group, but compressed-tensors does not decompress it.",
            stacklevel=1,
        )
    return Int4(size, model.stored_dtype)
