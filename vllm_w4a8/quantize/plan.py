"""Which projections of a decoder layer are quantized, and in what order."""

from dataclasses import dataclass

from torch import nn

from ..architectures import ATTENTION_NORM, MLP_NORM

ATTENTION_READERS = (
    "q_proj",
    "k_proj",
    "v_proj",
    "qkv_proj",
    "q_a_proj",
    "kv_a_proj_with_mqa",
)  # of the first norm

# Linears that read the same input, and the decoder layer's norm that makes it, if one does. MLA's kv_b_proj
# is left out, because vLLM's attention reads its weight for itself.
_ATTENTION = (
    (ATTENTION_READERS, ATTENTION_NORM),
    (("q_b_proj",), None),
    (("o_proj",), None),
)
_MLP = (
    (("gate_proj", "up_proj", "gate_up_proj", "fc1", "c_fc"), MLP_NORM),
    (("down_proj", "fc2", "c_proj"), None),
)


@dataclass(frozen=True)
class Step:
    """Modules that are solved together: linears with one input, or a layer's routed experts."""

    names: tuple[str, ...]
    norm: str | None
    routed: bool = False


def plan(layers: list[nn.Module], everything: bool) -> list[list[Step]]:
    """For each layer, its steps. Each comes after those that make its input, and routed experts come last."""
    steps = [_all_steps(layer) for layer in layers]
    if everything:
        return steps
    if any(step.routed for layer in steps for step in layer):
        return [[step for step in layer if step.routed] for layer in steps]
    return [[step for step in layer if not step.names[0].startswith("self_attn.")] for layer in steps]


def _all_steps(layer: nn.Module) -> list[Step]:
    steps = []
    for parent, module in sorted(layer.named_modules(), key=lambda item: item[0] != "self_attn"):
        if parent.endswith(".experts"):
            steps.append(Step((parent,), MLP_NORM, routed=True))
        for leaves, norm in _ATTENTION if parent == "self_attn" else _MLP:
            names = [
                f"{parent}.{leaf}" for leaf in leaves if isinstance(getattr(module, leaf, None), nn.Linear)
            ]
            if names:
                steps.append(Step(tuple(names), norm))
    return sorted(steps, key=lambda step: step.routed)
