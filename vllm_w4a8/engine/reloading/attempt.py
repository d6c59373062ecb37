"""What one reload writes. Tensors go by their first name in the model, so that tied ones are one."""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.attention import is_deferred_attention_layer

from ...compat.reloading import (
    STAY_IN_PLACE,
    UNWATCHED,
    checkpoint_parameters,
    served_tensors,
    watch_arrivals,
)

Piece = tuple[str, Any, Any]  # a parameter, with an expert's number and shard id if it is one expert's


class Attempt:
    def __init__(self, model: nn.Module) -> None:
        self.layers = {layer: name for name, layer in model.named_modules()}
        self.tensors: dict[str, Tensor] = {}
        self.own: dict[nn.Module, dict[str, str]] = {layer: {} for layer in self.layers}
        first: dict[int, str] = {}
        for layer, leaf, name, tensor in self._all():
            self.own[layer][leaf] = name = first.setdefault(id(tensor), name)
            self.tensors[name] = tensor
        self.names = {_plain(name): self.own[layer][leaf] for layer, leaf, name, _ in self._all()}
        self.pieces: dict[nn.Module, set[Piece]] = defaultdict(set)  # that reached each layer's loaders
        self.reported: set[str] = set()  # as loaded, by the model
        self.watched: set[str] = set()  # only their loaders can reach these
        self.copied: set[str] = set()  # straight into place
        self.before: dict[str, Tensor] = {}  # the few that loaders write with no one looking

    def _all(self) -> Iterator[tuple[nn.Module, str, str, Tensor]]:
        for layer, prefix in self.layers.items():
            for leaf, tensor in served_tensors(layer).items():
                yield layer, leaf, f"{prefix}.{leaf}".lstrip("."), tensor

    def watch(self) -> None:
        """Follow a layerwise reload, from before its first tensor."""
        for layer, own in self.own.items():
            if watch_arrivals(layer, partial(self._note, layer)):
                self.watched.update(name for leaf, name in own.items() if leaf not in STAY_IN_PLACE)
            self.before |= {own[leaf]: _bytes(self.tensors[own[leaf]]) for leaf in own.keys() & UNWATCHED}
        self.watched -= self.before.keys()

    def _note(self, layer: nn.Module, leaf: str, arguments: Mapping[str, Any]) -> None:
        one_expert = "expert_id" in arguments and getattr(arguments.get("loaded_weight"), "ndim", 3) < 3
        expert, shard = (arguments["expert_id"], arguments.get("shard_id")) if one_expert else (None, None)
        self.pieces[layer].add((leaf, expert, shard))

    def name_of(self, name: str) -> str | None:
        return self.names.get(_plain(name))

    def report(self, loaded: Iterable[str] | None, filled: Container[Tensor]) -> None:
        """Take what the model's loader returned, and the parameters that were `filled` past it."""
        self.copied.update(name for name in self.before if self.tensors[name] in filled)
        self.reported.update(filter(None, map(self.name_of, loaded or ())))

    def written(self) -> set[str]:
        """vLLM rewrites the whole of a layer that anything came for, but for what stays in place."""
        names = self.copied | (self.reported - self.watched)
        for layer, pieces in self.pieces.items():
            kept = STAY_IN_PLACE - {leaf for leaf, _, _ in pieces}
            names |= {name for leaf, name in self.own[layer].items() if leaf not in kept} - self.before.keys()
        return names | {
            name for name, old in self.before.items() if not _bytes(self.tensors[name]).equal(old)
        }

    def loadable(self) -> set[str]:
        """The parameters that a checkpoint fills. Attention derives its own, or can do without."""
        return {
            name
            for layer, own in self.own.items()
            if not is_deferred_attention_layer(layer)
            for leaf, name in own.items()
            if isinstance(self.tensors[name], nn.Parameter) and self.tensors[name].numel()
            if leaf in STAY_IN_PLACE or checkpoint_parameters(layer)
        }


def _plain(name: str) -> str:
    """LoRA moves a layer one level down."""
    return name.replace(".base_layer.", ".")


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.detach().flatten().clone().view(torch.uint8)
