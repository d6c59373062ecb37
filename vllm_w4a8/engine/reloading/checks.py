"""What vLLM's reload would take without a word, and serve wrongly."""

from collections.abc import Iterator
from typing import NoReturn

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.attention import is_deferred_attention_layer
from vllm.model_executor.layers.fused_moe import MoERunner, RoutedExperts
from vllm.model_executor.layers.linear import StackedColumnParallelLinear

from ...checkpoints.checkpoint import Checkpoint
from ...checkpoints.names import split_name
from ...checkpoints.scheme import check_finite, is_wide_float
from ...compat.reloading import checkpoint_parameters
from ...errors import NAME, listed
from ...layers.base import W4A8Method
from ...loading.experts import DOWN, GATE_UP, local_parts
from ...loading.stream import Tensors
from .attempt import Attempt

_OPTIONAL = {"g_idx", "weight_g_idx", "weight_shape"}


def with_checked_shapes(weights: Tensors, checkpoint: Checkpoint) -> Iterator[tuple[str, Tensor]]:
    """vLLM's loaders cut their shard out of a float tensor of any larger size."""
    for name, tensor in weights:
        header = checkpoint.headers.get(name)
        misfits = header and tensor.shape != header.shape and max(tensor.shape + header.shape, default=1) > 1
        if header and misfits and not checkpoint.scheme_of(split_name(name)[0]):
            raise ValueError(f"{NAME}: the new {name} is {list(tensor.shape)}, not {list(header.shape)}")
        yield name, tensor


def in_kernel_format(weights: Tensors, attempt: Attempt) -> Iterator[tuple[str, Tensor]]:
    """vLLM copies each of these into its parameter, and would broadcast it or cast it."""
    for name, tensor in weights:
        if (known := attempt.name_of(name)) is None:
            raise ValueError(f"{NAME}: the model has no parameter {name}")
        old = attempt.tensors[known]
        same_kind = tensor.dtype == old.dtype or (is_wide_float(tensor.dtype) and is_wide_float(old.dtype))
        if tensor.shape != old.shape or not same_kind:
            raise ValueError(
                f"{NAME}: the new {name} is {tensor.dtype} {list(tensor.shape)}, "
                f"not {old.dtype} {list(old.shape)}"
            )
        try:
            if tensor.is_floating_point():
                check_finite(tensor.to(old.dtype))
        except ValueError as error:
            raise ValueError(f"{NAME}: cannot load {name}: {error}") from None
        attempt.copied.add(known)
        yield name, tensor


def check_layers_are_whole(attempt: Attempt, checkpoint: Checkpoint) -> None:
    """vLLM fills what a layer did not get with zeros. In the checkpoint's format, ours check themselves."""
    stored = {"weight", "bias", *(split_name(name)[1] for name in checkpoint.headers)} - _OPTIONAL
    for layer, name in attempt.layers.items():
        if isinstance(getattr(layer, "quant_method", None), W4A8Method):
            own = {n for n in attempt.own[layer].values() if isinstance(attempt.tensors[n], nn.Parameter)}
            packed = {n for n in own if attempt.tensors[n].numel() and not n.endswith("bias")}
            if packed & attempt.copied and packed - attempt.copied:
                _lacks(min(packed - attempt.copied))
        elif layer in attempt.pieces and not is_deferred_attention_layer(layer):
            for part in _missing_parts(layer, attempt, stored):
                _lacks(f"{name}.{part}")


def _missing_parts(layer: nn.Module, attempt: Attempt, stored: set[str]) -> Iterator[str]:
    pieces = attempt.pieces[layer]
    came, needed = {leaf for leaf, _, _ in pieces}, checkpoint_parameters(layer)
    if hasattr(layer, "quant_method"):  # which may make parameters that no checkpoint has
        needed = [leaf for leaf in needed if leaf.removeprefix(GATE_UP).removeprefix(DOWN) in stored]
    yield from (leaf for leaf in needed if leaf not in came)
    if isinstance(layer, StackedColumnParallelLinear):
        yield from (
            part for part in layer.pop_missing_shards() if part.partition(".")[0] in (*needed, "bias")
        )
    for leaf in needed if isinstance(layer, RoutedExperts) else ():
        if (leaf, None, None) not in pieces and not leaf.endswith("bias"):
            places = local_parts(layer, GATE_UP if leaf.startswith(GATE_UP) else DOWN)  # type: ignore[arg-type]
            yield from (f"{leaf}.{e}.{shard}" for e, shard in places if (leaf, e, shard) not in pieces)


def _lacks(name: str) -> NoReturn:
    raise ValueError(f"{NAME}: the new weights lack {name}. Send all parts of that layer.")


def check_nothing_was_lost(attempt: Attempt, written: set[str]) -> None:
    """A model that copies a tensor past its parameter's loader writes, in a reload, to the meta device."""
    if lost := sorted(attempt.reported - written):
        raise ValueError(f"{NAME}: vLLM's loader for this model cannot reload {listed(lost)}. Restart it.")


def check_experts_have_not_moved(model: nn.Module) -> None:
    """vLLM loads each expert into the place that it had at start-up."""
    for runner in model.modules():
        state = runner.eplb_state if isinstance(runner, MoERunner) else None
        if state is not None and (places := state.logical_to_physical_map) is not None:
            experts = torch.arange(len(places), device=places.device)[:, None]
            if ((places >= 0) & (places % len(places) != experts)).any():
                raise ValueError(f"{NAME} cannot reload weights once --enable-eplb has moved experts")
