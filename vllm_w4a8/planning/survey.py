"""Which modules of a checkpoint each layer gets, found by loading its headers into a model without memory."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from ..checkpoints.checkpoint import BESIDE_ANY_WEIGHT, CACHE_SCALES, Checkpoint
from ..checkpoints.headers import Header
from ..checkpoints.names import DOWN, EXPERT, SYNONYMS, split_name
from ..checkpoints.scheme import Delegated, Scheme
from ..compat.meta import Blueprint
from .guess import usual_names
from .layers import (
    ROUTING_BIAS,
    Key,
    LayerInfo,
    Obstacle,
    Part,
    describe_layer,
    expert_parameters,
    projections_of,
    sizes_of,
)
from .probe import Arrival, Probe
from .validate import LOADER_ERRORS, cannot_take, check_all_loaded

# What PyTorch raises where a tensor without data will not do.
_NEEDS_DATA = (NotImplementedError, TypeError)


@dataclass(frozen=True)
class Survey:
    layers: Mapping[Key, LayerInfo] = field(default_factory=dict)
    elsewhere: frozenset[str] = frozenset()  # the modules that go to parameters outside those layers
    fault: ValueError | None = None  # of the tensors that stay floats
    doubt: str | None = None  # why there are no layers


def survey(blueprint: Blueprint, checkpoint: Checkpoint) -> Survey:
    if not checkpoint.headers:
        return Survey(doubt="the tensors' headers are not known")
    return _Surveyor(blueprint, checkpoint).run()


class _Surveyor:
    def __init__(self, blueprint: Blueprint, checkpoint: Checkpoint) -> None:
        self.blueprint, self.checkpoint = blueprint, checkpoint
        self.dtype = blueprint.dtype
        # The experts that are stored one by one: layer -> projection -> number -> module.
        self.families: dict[str, dict[str, dict[int, str]]] = defaultdict(lambda: defaultdict(dict))
        for expert in map(EXPERT.fullmatch, checkpoint.modules):
            if expert and expert["number"]:
                self.families[expert["layer"]][expert["projection"]][int(expert["number"])] = expert[0]

    def run(self) -> Survey:
        try:
            self.probe = probe = Probe(self.blueprint, self._is_packed)
        except Exception as error:  # the real build raises it again, unless the meta device was the cause
            return Survey(doubt=f"the model cannot be built without memory ({error!r})")
        if any(
            getattr(probe.model, name, None) for name in ("secondary_weights", "allow_patterns_overrides")
        ):
            return Survey(doubt="the model chooses its own files")
        self.experts = [layer for layer in probe.layers.values() if isinstance(layer, RoutedExperts)]
        tensors = dict(sorted(self._as_floats()))
        try:
            loaded = probe.load(tensors.items())
        except (*_NEEDS_DATA, *LOADER_ERRORS) as error:
            name = probe.loading
            if name is None or isinstance(error, _NEEDS_DATA) or isinstance(self._scheme(name), Delegated):
                return Survey(doubt=f"the model's loader needs the tensors themselves ({error!r})")
            raise cannot_take(name, *tensors[name], error) from error
        stacked = self._find_stacks()
        copied, in_model = probe.copied(), set(probe.model.modules())
        layers = {
            key: self._describe(layer, key[0], copied.get(layer, set()), stacked.get(layer))
            if layer in in_model
            else LayerInfo(key[0], describe_layer(layer, key[0], (), None).kind, (), {})
            for key, layer in probe.layers.items()
        }
        elsewhere = frozenset(
            split_name(name)[0] for name in copied.get(None, ()) if name.endswith(".weight")
        )
        return Survey(layers, elsewhere, self._fault(tensors, loaded, layers))

    def _fault(
        self, tensors: Mapping[str, Header], loaded: set[str] | None, layers: Mapping[Key, LayerInfo]
    ) -> ValueError | None:
        for name, error in self.probe.misfits:
            return cannot_take(name, *tensors[name], error)
        filled: list[Any] = []
        for key, info in layers.items():
            if isinstance(layer := self.probe.layers[key], RoutedExperts):
                filled += expert_parameters(layer)
                filled += [layer.e_score_correction_bias] * (f"{info.family}.{ROUTING_BIAS}" in tensors)
        try:
            check_all_loaded(self.probe.model, loaded, self.blueprint, filled)
        except ValueError as error:
            return error
        return None

    def _scheme(self, name: str) -> Scheme | Delegated | None:
        module = split_name(name)[0]
        return self.checkpoint.scheme_of(module) if module in self.checkpoint.modules else None

    def _is_packed(self, name: str) -> bool:
        return isinstance(self._scheme(name), Scheme)

    def _as_floats(self) -> Iterator[tuple[str, Header]]:
        """The checkpoint as it was before it was quantized. Of numbered experts a few stand for the rest."""
        checkpoint, left_out = self.checkpoint, self._left_out()
        unbiased = self.experts and not any(layer.moe_config.has_bias for layer in self.experts)
        for name, header in checkpoint.headers.items():
            module, leaf = split_name(name)
            if module in left_out or (checkpoint.format and leaf in CACHE_SCALES):
                continue
            if leaf == "bias" and unbiased and EXPERT.fullmatch(module):  # the stream insists on zeros
                continue
            if leaf in BESIDE_ANY_WEIGHT or not checkpoint.scheme_of(module):
                yield name, header
        for module in checkpoint.stored.keys() - left_out:
            if checkpoint.scheme_of(module):
                numbered = (expert := EXPERT.fullmatch(module)) is None or expert["number"]
                name = f"{module}.weight" if numbered else checkpoint.float_name(module)
                yield name, Header(self.dtype, checkpoint.shape_of(module))

    def _left_out(self) -> set[str]:
        left_out = set(self.checkpoint.stacks.modules)
        local = {self._first_local(layer) for layer in self.experts}  # a loader may skip other ranks'
        for family in self.families.values() if self.experts else ():
            for numbers in family.values():
                shown = {min(numbers), *local}
                left_out.update(module for number, module in numbers.items() if number not in shown)
        return left_out

    @staticmethod
    def _first_local(layer: RoutedExperts) -> int:
        return next(filter(layer.expert_map_manager.is_local_expert, range(layer.global_num_experts)), 0)

    def _find_stacks(self) -> dict[Any, str]:
        """The layer for each family of 4-bit stacks: where its loader sends floats, or else its namesake."""
        checkpoint, found = self.checkpoint, {}
        stacks = {
            expert["layer"]: expert[0] for s in checkpoint.origins.values() if (expert := EXPERT.fullmatch(s))
        }
        for family, stack in stacks.items():
            pieces = [module for numbers in self.families[family].values() for module in numbers.values()]
            piece = next(module for module in pieces if checkpoint.origins.get(module) == stack)
            shape = checkpoint.shape_of(piece)
            count = max(map(len, self.families[family].values()))
            whole = (
                count,
                shape[0] * (sum(checkpoint.origins.get(m) == stack for m in pieces) // count),
                shape[1],
            )
            for name, sizes in (f"{piece}.weight", shape), (checkpoint.float_name(stack), whole):
                before = {layer: len(arrivals) for layer, arrivals in self.probe.arrivals.items()}
                with suppress(*_NEEDS_DATA, *LOADER_ERRORS):
                    self.probe.load([(name, Header(self.dtype, sizes))])
                reached = [
                    k for k, arrivals in self.probe.arrivals.items() if len(arrivals) > before.get(k, 0)
                ]
                if reached:
                    del self.probe.arrivals[reached[0]][before.get(reached[0], 0) :]
                    found[reached[0]] = family
                    break
            else:
                found |= {layer: family for layer in self.experts if layer.layer_name == family}
        return found

    def _describe(self, layer: Any, name: str, copied: set[str], stacked: str | None) -> LayerInfo:
        arrivals = self.probe.arrivals.get(layer, [])
        obstacle = None
        if any(not arrival.unchanged and self._is_packed(arrival.name) for arrival in arrivals):
            obstacle = Obstacle.REORDERED
        if copied and not arrivals and not stacked:
            parts = [Part(split_name(tensor)[0], tuple(sizes_of(layer))) for tensor in sorted(copied)]
            return describe_layer(layer, name, tuple(parts), Obstacle.COPIED)
        if isinstance(layer, VocabParallelEmbedding):  # tied to another, or lent by a draft's target
            return describe_layer(layer, name, (), None)
        if isinstance(layer, RoutedExperts):
            parts = self._expert_parts(layer, arrivals, stacked)
        else:
            parts = [Part(split_name(arrival.name)[0], arrival.slots, arrival.shape) for arrival in arrivals]
        return describe_layer(layer, name, (*parts, *_absent_parts(layer, name, parts)), obstacle)

    def _expert_parts(self, layer: RoutedExperts, arrivals: list[Arrival], stacked: str | None) -> list[Part]:
        parts, moe = {}, layer.moe_config
        for arrival in arrivals:
            module, ((number, shard),) = split_name(arrival.name)[0], arrival.slots
            expert = EXPERT.fullmatch(module)
            if expert and expert["number"]:
                shown = self.checkpoint.modules[module].get("weight")
                for number, other in self.families[expert["layer"]][expert["projection"]].items():
                    own = self.checkpoint.modules[other].get("weight")
                    shape = arrival.shape if own == shown else own and own.shape
                    parts[number, shard] = Part(other, ((number, shard),), shape)
            elif not moe.num_logical_experts <= number < layer.global_num_experts:  # not a redundant copy
                parts[number, shard] = Part(module, arrival.slots, arrival.shape)
                if number == self._first_local(layer):  # the loader may have cut other ranks' experts off
                    for other_number in range(moe.num_logical_experts):
                        if not layer.expert_map_manager.is_local_expert(other_number):
                            parts.setdefault((other_number, shard), Part(module, ((other_number, shard),)))
        for projection, numbers in self.families[stacked].items() if stacked else ():
            gated = "w3" in projections_of(layer)
            shard = (
                "w2"
                if projection in DOWN
                else "w3"
                if gated and projection in ("w3", SYNONYMS["w3"])
                else "w1"
            )
            parts |= {(number, shard): Part(module, ((number, shard),)) for number, module in numbers.items()}
        return list(parts.values())


def _absent_parts(layer: Any, name: str, parts: list[Part]) -> list[Part]:
    """For the slots that nothing fills, named after those that something does."""
    filled = {slot for part in parts for slot in part.slots}
    missing = [slot for slot, (n, _) in sizes_of(layer).items() if n and slot not in filled]
    if not missing:
        return []
    expert = parts and EXPERT.fullmatch(parts[0].module)
    if isinstance(layer, RoutedExperts):
        name = expert["layer"] if expert else name
    elif parts:
        name = parts[0].module.rpartition(".")[0] + "." + name.rpartition(".")[2]
    names = usual_names(layer, name)
    return [Part(names[slot], (slot,), absent=True) for slot in missing]
