"""Holds a checkpoint's modules against the model's config, where there is no model to load them into."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from .common import damaged
from .headers import Header
from .names import DOWN, EXPERT, HALVES, kind_of_name
from .scheme import Kind

_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")
_LAYER = re.compile(r"(?:language_model\.)?model\.(?:language_model\.)?layers\.(\d+)\.")
# A projection, and the neighbours that show that it is needed. Fewer would not: MLA has a q alone.
_IMPLIED = {
    "q_proj": ("k_proj", "v_proj", "o_proj"),
    "k_proj": ("q_proj", "v_proj"),
    "v_proj": ("q_proj", "k_proj"),
    "up_proj": ("gate_proj", "down_proj"),
}


def count_in(config: Mapping[str, Any], *keys: str) -> int | None:
    """The first key's that is one number. Some configs have a list, with one for each layer."""
    return next((n for n in map(config.get, keys) if type(n) is int and n > 0), None)


def layer_of(module: str) -> int | None:
    """The number of the text model's decoder layer that holds the module."""
    return int(layer[1]) if (layer := _LAYER.match(module)) else None


def check_layers(config: Mapping[str, Any], modules: Mapping[str, Any]) -> None:
    layers = set(map(layer_of, modules)) - {None}
    for number in range(count_in(config, "num_hidden_layers") or 0) if layers else ():
        if number not in layers:
            damaged(f"the checkpoint lacks layer {number}")
    for module in modules:
        parent = module.rpartition(".")[0]
        if layer_of(module) is None or kind_of_name(module) is Kind.OTHER:
            continue
        for leaf, signs in _IMPLIED.items():
            spared = leaf == "v_proj" and config.get("attention_k_eq_v")
            if (
                not spared
                and f"{parent}.{leaf}" not in modules
                and all(f"{parent}.{s}" in modules for s in signs)
            ):
                damaged(f"the checkpoint lacks {parent}.{leaf}")


def check_experts(config: Mapping[str, Any], parts: Sequence[str]) -> None:
    """`parts` are the modules of one layer's experts."""
    experts = [expert for part in parts if (expert := EXPERT.fullmatch(part)) and expert["number"]]
    if not experts or (count := count_in(config, *_EXPERT_COUNTS)) is None:
        return
    layer, projections = experts[0]["layer"], sorted({expert["projection"] for expert in experts})
    left = set(parts)
    for module in (f"{layer}.{number}.{leaf}" for number in range(count) for leaf in projections):
        if module not in left:
            damaged(f"the checkpoint lacks {module}")
        left.remove(module)
    if left:
        damaged(f"the model's config has no place for {min(left)}")


def check_width(config: Mapping[str, Any], module: str, rows: int) -> None:
    """Of one expert's gate or up projection."""
    expert, width = EXPERT.fullmatch(module), count_in(config, "moe_intermediate_size")
    alone = expert and expert["number"] and expert["projection"] not in (*DOWN, *HALVES)
    if alone and width and layer_of(module) is not None and rows != width:
        damaged(f"{module} has {rows} rows, but the model's config gives {width}")


def check_scaled(module: str, tensors: Mapping[str, Header]) -> None:
    """Every scheme that stays with vLLM has values and their scales."""
    if not tensors.keys() & {"weight", "weight_packed", "qweight"}:
        damaged(f"the checkpoint lacks the weight of {module}")
    if not any(leaf.startswith(("weight_scale", "scale")) for leaf in tensors):
        damaged(f"the checkpoint lacks the weight scale of {module}")
