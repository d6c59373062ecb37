"""Which projections of a decoder layer are quantized, and in what order."""

from dataclasses import dataclass, replace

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
    attention: bool = False
    bits: int = 4


def plan(layers: list[nn.Module], everything: bool, other_bits: int = 16) -> list[list[Step]]:
    """For each layer, its steps. Each comes after those that make its input, and routed experts come last.

    `everything` gets 4 bits, or else the bulk of the weights does and the other projections get `other_bits`.
    """
    steps = [_all_steps(layer) for layer in layers]
    is_moe = any(step.routed for layer in steps for step in layer)

    def sized(step: Step) -> Step:
        in_bulk = step.routed if is_moe else not step.attention
        return step if everything or in_bulk else replace(step, bits=other_bits)

    return [[step for step in map(sized, layer) if step.bits < 16] for layer in steps]


def _all_steps(layer: nn.Module) -> list[Step]:
    steps = []
    for parent, module in layer.named_modules():
        if parent.rpartition(".")[2] == "experts":
            steps.append(Step((parent,), MLP_NORM, routed=True))
        attention = parent == "self_attn" or (parent == "mixer" and hasattr(module, "o_proj"))
        for leaves, norm in _ATTENTION if attention else _MLP:
            names = [
                f"{parent}.{leaf}" for leaf in leaves if isinstance(getattr(module, leaf, None), nn.Linear)
            ]
            if names:
                steps.append(Step(tuple(names), norm, attention=attention))
    return sorted(steps, key=lambda step: (step.routed, not step.attention))
