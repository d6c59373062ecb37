"""A layer's modules by their names, where the model's loader cannot be traced: without headers, mostly."""

from collections.abc import Callable, Iterable
from typing import Any

from vllm.model_executor.layers.fused_moe import RoutedExperts

from ..architectures import Architecture
from ..checkpoints.checkpoint import Checkpoint
from ..checkpoints.names import DOWN, EXPERT, FUSIONS, split_name
from ..checkpoints.stacked_experts import synonym
from .layers import LayerInfo, Obstacle, Part, Slot, describe_layer, projections_of, sizes_of


def usual_names(layer: Any, name: str) -> dict[Slot, str]:
    """What most checkpoints would call the module for each of the layer's slots."""
    slots = sizes_of(layer)
    if isinstance(layer, RoutedExperts):
        leaves = projections_of(layer)
        return {(expert, shard): f"{name}.{expert}.{leaves[shard]}" for expert, shard in slots}
    parent, dot, leaf = name.rpartition(".")
    fusions = getattr(getattr(layer, "quant_config", None), "packed_modules_mapping", {})
    parts = fusions.get(leaf) or FUSIONS.get(leaf, (leaf,))
    # A part may fill several slots. Which ones matters only to messages.
    parts = [parts[0]] * (len(slots) - len(parts)) + list(parts)
    return {slot: parent + dot + part for slot, part in zip(slots, parts, strict=False)}


class Guesses:
    def __init__(
        self,
        checkpoint: Checkpoint,
        architecture: Architecture,
        renames: Iterable[Callable[[str], str | None]] = (),
    ) -> None:
        """`renames` are the model's, for the checkpoint's tensors."""
        self.architecture = architecture
        self.in_model = {module: module for module in checkpoint.modules}  # by the name that the model has
        for rename in renames:
            for name, module in list(self.in_model.items()):
                if renamed := rename(f"{name}.weight"):
                    self.in_model[split_name(renamed)[0]] = module

    def describe(self, layer: Any, name: str) -> LayerInfo:
        """Modules that the checkpoint does not have keep the model's names."""
        names = usual_names(layer, name)
        found = {slot: self._find(module) or self._find(name) for slot, module in names.items()}
        parts = tuple(Part(found[slot] or module, (slot,)) for slot, module in names.items())
        if any(found.values()):
            if isinstance(layer, RoutedExperts):
                parts = tuple(part._replace(absent=not found[part.slots[0]]) for part in parts)
            else:  # a part may be another's copy, as Gemma 4's v is its k's
                parts = tuple(part for part in parts if found[part.slots[0]])
        reordered = any(part.module.rpartition(".")[2] in self.architecture.reordered for part in parts)
        return describe_layer(layer, name, parts, Obstacle.REORDERED if reordered else None)

    def _find(self, name: str) -> str | None:
        name = name.replace(".mtp_block.", ".")  # a level that only vLLM's draft models have
        candidates = [name, f"{name}.layer"]
        if expert := EXPERT.fullmatch(name):
            layer, projection = expert["layer"], expert["projection"]
            fused = "down_proj" if projection in DOWN else "gate_up_proj"
            for other in (name, f"{layer}.{expert['number']}.{fused}", f"{layer}.{fused}"):
                candidates += [other, synonym(other)]
        return next((self.in_model[other] for other in candidates if other in self.in_model), None)
