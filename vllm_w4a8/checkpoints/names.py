"""What the name of a module or a tensor says about it."""

import re

from .scheme import Kind

_ROUTERS = {"gate", "router", "shared_expert_gate"}
_IN_ROUTERS = {"layer", "proj", "wg", "classifier"}  # where a router is a module that holds its linear
_MLP = {"gate_up_proj", "gate_proj", "up_proj", "down_proj"}
# Not MLA's kv_b_proj, whose weight the attention layer reads for itself.
_ATTENTION = {
    *("qkv_proj", "q_proj", "k_proj", "v_proj", "o_proj"),
    *("fused_qkv_a_proj", "q_a_proj", "q_b_proj", "kv_a_proj_with_mqa"),
}
_ENCODERS = ("visual", "vision", "audio")
_READ_AS_FLOATS = {"lm_head", "embed_tokens", "kv_b_proj"}
# By model type: the projections that vLLM's loader rearranges, taking them to be laid out as floats.
REARRANGED = {
    "bloom": ("query_key_value",),
    "falcon": ("query_key_value",),
    "llama4_text": ("q_proj", "k_proj", "wq", "wk"),
}

# The two ways to name an expert's projections.
SYNONYMS = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2", "gate_up_proj": "w13"}
SYNONYMS |= {short: long for long, short in SYNONYMS.items()}
DOWN = ("down_proj", "w2")
FUSIONS = {  # the usual ones, for a model that does not declare its own
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
}
HALVES = {"gate_up_proj": ("gate_proj", "up_proj"), "w13": ("w1", "w3")}

# A projection of one expert, or with no number, of all a layer's experts in a 3-D tensor.
EXPERT = re.compile(r"(?P<layer>.*\bexperts)\.(?:(?P<number>\d+)\.)?(?P<projection>\w+)")
_BARE = re.compile(r"(.*\bexperts\.(?:gate_up_proj|up_proj|down_proj|w13|w2))(_\w+)?")
_GRANITE = {"moe.input_linear.": "moe.experts.w13.", "moe.output_linear.": "moe.experts.w2."}


def split_name(tensor: str) -> tuple[str, str]:
    """A tensor's module, and its name in it. A 3-D tensor of experts may be a bare parameter."""
    for old, new in _GRANITE.items():
        tensor = tensor.replace(old, new)
    if bare := _BARE.fullmatch(tensor):
        return bare[1], "bias" if bare[2] == "_bias" else f"weight{bare[2] or ''}"
    module, _, leaf = tensor.rpartition(".")
    return module, leaf


def kind_of_name(module: str) -> Kind:
    """The job of a projection. A name that is not known here is `Kind.OTHER`."""
    *parents, leaf = module.split(".")
    if leaf in _ROUTERS or (leaf in _IN_ROUTERS and _ROUTERS.intersection(parents[-1:])):
        return Kind.ROUTER
    if EXPERT.fullmatch(module):
        return Kind.EXPERTS
    if any(parent.startswith(_ENCODERS) for parent in parents):
        return Kind.OTHER
    if leaf in _MLP:
        return Kind.SHARED_EXPERTS if any(p.startswith("shared_") for p in parents) else Kind.MLP
    return Kind.ATTENTION if leaf in _ATTENTION else Kind.OTHER


def needs_floats(module: str) -> bool:
    """Whether vLLM reads this module's weight for itself, or it is too sensitive for 8-bit inputs."""
    return module.rpartition(".")[2] in _READ_AS_FLOATS or kind_of_name(module) is Kind.ROUTER
