"""The model as vLLM builds it, in floats and on the meta device, with loaders that note what reaches them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from ..checkpoints.headers import Header
from ..compat.meta import Blueprint, isolated
from .building import answered_by
from .layers import WEIGHTED, Key, Slot, expert_parameters, sizes_of
from .trace import Tracer


class Arrival(NamedTuple):
    """A weight that reached a layer's own loader."""

    name: str
    slots: tuple[Slot, ...]
    shape: tuple[int, ...]
    unchanged: bool


class _PlainLinear(UnquantizedLinearMethod):
    """Some models order kernels for each layer of exactly the base class."""


class PlainExperts(FusedMoEMethodBase):
    """Float experts that will never run, so no kernel is chosen for them."""

    def create_weights(  # type: ignore[override]
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        **more: Any,
    ) -> None:
        n = intermediate_size_per_partition * (1 + self.moe.is_act_and_mul)
        for prefix, shape in (
            ("w13", (n, hidden_size)),
            ("w2", (hidden_size, intermediate_size_per_partition)),
        ):
            for leaf, sizes in {"weight": shape, "bias": shape[:1]}.items():
                if leaf == "weight" or self.moe.has_bias:
                    data = torch.empty(num_experts, *sizes, dtype=more["params_dtype"])
                    setattr(layer, f"{prefix}_{leaf}", nn.Parameter(data, requires_grad=False))

    def get_fused_moe_quant_config(self, layer: RoutedExperts) -> None:
        return None

    @property
    def supports_eplb(self) -> bool:
        return True


class Probe:
    def __init__(self, blueprint: Blueprint, packed: Callable[[str], bool]) -> None:
        """`packed` says which tensors stand in for 4-bit ones, whose layout is their format's."""
        self.packed, self.tracer = packed, Tracer()
        self.layers: dict[Key, Any] = {}
        self.seen: Counter[str] = Counter()
        self.arrivals: dict[nn.Module, list[Arrival]] = defaultdict(list)
        self.misfits: list[tuple[str, Exception]] = []  # the weights that a linear's loader did not take
        self.loading: str | None = None
        with answered_by(self):
            self.model = blueprint.build()
        for layer in self.layers.values():
            if isinstance(layer, RoutedExperts):
                self._listen_to_experts(layer)
            elif isinstance(layer, LinearBase) and hasattr(getattr(layer, "weight", None), "weight_loader"):
                weight: Any = layer.weight
                weight.weight_loader = partial(self._load_linear, layer, weight.weight_loader)

    def method_for(self, layer: nn.Module, name: str, declared: dict[str, Any] | None) -> Any:
        if isinstance(layer, WEIGHTED):
            self.layers[name, self.seen[name]] = layer
            self.seen[name] += 1
        if isinstance(layer, RoutedExperts):
            return PlainExperts(layer.moe_config)
        return _PlainLinear() if isinstance(layer, LinearBase) else None

    def rename(self, rename: Callable[[str], str | None]) -> None:
        """The loader itself will show that."""

    def load(self, headers: Iterable[tuple[str, Header]]) -> set[str] | None:
        """Pass tensors of these types and shapes through the model's loader, and return what that does."""
        tensors = [(name, self.tracer.tensor(name, header)) for name, header in headers]

        def watched() -> Iterable[tuple[str, Tensor]]:
            for self.loading, tensor in tensors:
                yield self.loading, tensor
            self.loading = None

        with torch.no_grad(), isolated(), self.tracer:
            loaded = self.model.load_weights(watched())
        return None if loaded is None else set(loaded)

    def copied(self) -> dict[nn.Module | None, set[str]]:
        """The tensors that were copied into each layer's weight. None stands for anywhere else."""
        owners = {
            parameter.untyped_storage(): layer
            for layer in sorted(
                self.layers.values(), key=lambda layer: not isinstance(layer, VocabParallelEmbedding)
            )
            for name, parameter in layer.named_parameters(recurse=False)
            if name in ("weight", "w13_weight", "w2_weight")
        }
        found: dict[nn.Module | None, set[str]] = defaultdict(set)
        for origin, storage in self.tracer.copies:
            found[owners.get(storage)].update(origin.names)
        return dict(found)

    def _note(self, layer: nn.Module, slots: tuple[Slot, ...], tensor: Tensor) -> tuple[str, ...]:
        names = origin.names if (origin := self.tracer.origin(tensor)) else ()
        unchanged = self.tracer.is_unchanged(tensor)
        self.arrivals[layer] += [Arrival(name, slots, tuple(tensor.shape), unchanged) for name in names]
        return names

    def _load_linear(
        self, layer: Any, stock: Any, param: Any, loaded_weight: Tensor, *shard: Any, **named: Any
    ) -> None:
        origin = self.tracer.origin(loaded_weight)
        packed = origin is not None and loaded_weight.ndim == 2 and all(map(self.packed, origin.names))
        if packed and self.tracer.is_unchanged(loaded_weight.T):  # GPT-2's floats are stored transposed
            loaded_weight = loaded_weight.T
        shard_id = next(iter((*shard, *named.values())), None)
        slots = tuple(sizes_of(layer)) if shard_id is None else shard_id
        names = self._note(layer, slots if isinstance(slots, tuple) else (slots,), loaded_weight)
        try:
            # Packing may have rounded K up.
            stock(param, loaded_weight[:, : layer.input_size] if packed else loaded_weight, *shard, **named)
        except (AssertionError, RuntimeError, ValueError) as error:
            if isinstance(error, NotImplementedError) or not names:
                raise
            self.misfits.append((names[0], error))

    def _listen_to_experts(self, layer: RoutedExperts) -> None:
        local = [e for e in range(layer.global_num_experts) if layer.expert_map_manager.is_local_expert(e)]

        def load(
            param: Any, loaded_weight: Tensor, weight_name: str, shard_id: str, expert_id: int, **unused: Any
        ) -> bool:
            if param is layer.w13_weight or param is layer.w2_weight:
                whole = loaded_weight.ndim == 3  # Llama 4's loader passes all of this rank's experts at once
                experts = [*local, *[layer.global_num_experts] * len(loaded_weight)] if whole else [expert_id]
                for expert, matrix in zip(experts, loaded_weight if whole else [loaded_weight], strict=False):
                    self._note(layer, ((expert, shard_id),), matrix)
            return True

        load.supports_moe_loading = True  # type: ignore[attr-defined]
        for parameter in expert_parameters(layer):
            vars(parameter)["weight_loader"] = load
