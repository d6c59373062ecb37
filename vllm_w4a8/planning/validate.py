"""Holds the modules that a layer gets against what it needs."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn
from vllm.config import LoadConfig
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.model_loader import DefaultModelLoader

from ..checkpoints.checkpoint import Checkpoint
from ..checkpoints.dequantize import check_dequantizes
from ..checkpoints.names import EXPERT, Kind
from ..checkpoints.scheme import Delegated, Role, Scheme
from ..compat.meta import Blueprint
from ..errors import NAME, damaged, refuse
from .layers import LayerInfo, Part

LOADER_ERRORS = (AssertionError, AttributeError, KeyError, RuntimeError, ValueError)


def cannot_take(name: str, dtype: torch.dtype, shape: Sequence[int], error: Exception) -> ValueError:
    """vLLM's own loaders do not say which tensor it was that did not fit."""
    return ValueError(f"{NAME}: the model cannot take {name}, {dtype} {list(shape)} ({error!r:.400})")


def check_parts(info: LayerInfo, checkpoint: Checkpoint, planned: Scheme | Delegated | None) -> None:
    """For experts, whatever they run: vLLM's own methods would pass over a missing or a surplus one."""
    distinct: dict[object, Part] = {}  # a layer's experts are many, and nearly all alike
    for part in info.parts:
        if part.absent:
            damaged(f"the checkpoint lacks {part.module}.{_values_leaf(info, checkpoint)}")
        check_has_place(info, part.module, part.slots)
        if tensors := checkpoint.modules.get(part.module):
            like = part.module.rpartition(".")[2], info.sizes[part.slots[0]], part.shape, *tensors.items()
            distinct.setdefault(like, part)
    leaves: dict[object, set[str]] = defaultdict(set)  # that any part in the same scheme and role has
    for part in distinct.values():
        rounded = planned if isinstance(planned, Scheme) and planned.source else None
        _check_part(info, part, checkpoint, rounded or checkpoint.scheme_of(part.module))
        if (
            isinstance(planned, Scheme)
            and planned.rounds
            and not rounded
            and checkpoint.scheme_of(part.module)
        ):
            check_dequantizes(checkpoint, part.module)
            _check_part(info, part, checkpoint, None)
        leaves[_role(part, checkpoint)] |= checkpoint.modules[part.module].keys()
    for part in distinct.values() if info.kind is Kind.EXPERTS else ():
        scheme, tensors = checkpoint.scheme_of(part.module), checkpoint.modules[part.module]
        wanted = leaves[_role(part, checkpoint)] if scheme else set()
        if isinstance(scheme, Scheme):
            wanted = wanted & {spec.name for spec in scheme.tensors if spec.kept}
        for leaf in sorted(wanted - tensors.keys()):
            damaged(f"the checkpoint lacks {part.module}.{leaf}")
        for leaf in () if scheme else sorted(tensors.keys() - {"weight", "bias"}):
            damaged(f"{part.module}.{leaf} is no part of a float weight")


def check_has_place(info: LayerInfo, module: str, slots: Sequence[Any]) -> None:
    if info.kind is Kind.EXPERTS and not all(slot in info.sizes for slot in slots):
        if not {shard for _, shard in slots} <= {"w1", "w2", "w3"}:
            refuse(
                f"experts one by one, such as {module}, for a model whose loader joins them in its own way"
            )
        damaged(f"{module} is one more expert than the model's config has")


def check_has_bias(info: LayerInfo, module: str, checkpoint: Checkpoint) -> None:
    if info.has_bias and "bias" not in checkpoint.modules.get(module, ()):
        damaged(f"the checkpoint lacks {module}.bias")


def _role(part: Part, checkpoint: Checkpoint) -> tuple[str, type]:
    return part.module.rpartition(".")[2], type(checkpoint.scheme_of(part.module))


def _values_leaf(info: LayerInfo, checkpoint: Checkpoint) -> str:
    scheme = checkpoint.scheme_of(info.modules[0])
    codes = scheme.kept(Role.CODES) if isinstance(scheme, Scheme) else None
    return codes.name if codes else "weight"


def _check_part(
    info: LayerInfo, part: Part, checkpoint: Checkpoint, scheme: Scheme | Delegated | None
) -> None:
    if (expert := EXPERT.fullmatch(part.module)) and expert["number"] and info.kind is Kind.EXPERTS:
        check_has_bias(info, part.module, checkpoint)
    n, k = sum(info.sizes[slot][0] for slot in part.slots), info.sizes[part.slots[0]][1]
    if isinstance(scheme, Scheme):
        whole = part.shape is not None or info.kind is Kind.EXPERTS or len(info.sizes) == 1
        checkpoint.check_tensors(
            part.module, scheme, scheme.matrix(*(n, k) if whole else checkpoint.shape_of(part.module))
        )
    elif scheme is None and part.shape not in (None, (n, k)):
        damaged(f"cannot load {part.module}.weight: expected floats {[n, k]}, found {list(part.shape or ())}")


def check_all_loaded(
    model: nn.Module, loaded: set[str] | None, blueprint: Blueprint, filled: Iterable[nn.Parameter]
) -> None:
    """The check for missing tensors that vLLM skips for quantized models, unless it is switched off.

    `loaded` is what the model's loader returned. The `filled` parameters are known to be whole.
    """
    if loaded is None or not blueprint.tracks:
        return
    aliases = dict(model.named_parameters(remove_duplicate=False))  # a parameter loads under any of its names
    whole = {*filled, *(aliases[name] for name in loaded if name in aliases)}
    for layer in model.modules() if blueprint.is_draft else ():
        if isinstance(layer, VocabParallelEmbedding):  # a draft is lent its target's embedding and head later
            whole.update(layer.parameters())
    loaded = loaded | {name for name, parameter in aliases.items() if parameter in whole}
    try:
        DefaultModelLoader(LoadConfig()).track_weights_loading(model, loaded, quantized=True)
    except ValueError as error:
        damaged(str(error))
