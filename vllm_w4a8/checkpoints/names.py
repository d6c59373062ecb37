"""What the name of a module or a tensor says about it."""

import re
from enum import Enum


class Kind(Enum):
    """The job of a layer. The values are the names in the start-up summary."""

    EXPERTS = "routed experts"
    SHARED_EXPERTS = "shared experts"
    MLP = "MLP"
    ATTENTION = "attention"
    LINEAR_ATTENTION = "linear attention"  # its large projections
    ROUTER = "routers"
    OTHER = "other linears"


# What the option `attention_bits` is for, unless the layer is rounded or stored otherwise.
BESIDE_EXPERTS = (Kind.ATTENTION, Kind.LINEAR_ATTENTION, Kind.SHARED_EXPERTS, Kind.MLP)


_ROUTERS = {"gate", "router", "shared_expert_gate"}
_IN_ROUTERS = {"layer", "proj", "wg", "classifier"}  # where a router is a module that holds its linear
_MLP = {"gate_up_proj", "gate_proj", "up_proj", "down_proj"}
# Not MLA's kv_b_proj, whose weight the attention layer reads for itself.
_ATTENTION = {
    *("qkv_proj", "q_proj", "k_proj", "v_proj", "o_proj"),
    *("fused_qkv_a_proj", "q_a_proj", "q_b_proj", "kv_a_proj_with_mqa"),
}
_LINEAR_ATTENTION = {"in_proj_qkvz", "in_proj_qkv", "in_proj_z", "out_proj"}
_ENCODERS = ("visual", "vision", "audio")
# Older decoders' names, which say what they are only with their parent's. Towers use them too.
_BY_PARENT = {
    Kind.ATTENTION: (
        {"attn", "attention", "self_attn", "self_attention"},
        {
            "c_attn",
            "q_attn",
            "c_proj",
            "query_key_value",
            "dense",
            "out_proj",
            "wqkv",
            "Wqkv",
            "W_pack",
            "wo",
        },
    ),
    Kind.MLP: (
        {"mlp", "feed_forward", "ffn", "shared_mlp"},
        {
            "c_fc",
            "c_proj",
            "dense_h_to_4h",
            "dense_4h_to_h",
            "fc1",
            "fc2",
            "fc_in",
            "fc_out",
            "w1",
            "w2",
            "w3",
            "w13",
        }
        | {"input_linear", "output_linear"},
    ),
}
_TOWERS = ("encoder", "image", "speech", "sam_", "vit", "vpm", "apm", "resampler")
_READ_AS_FLOATS = {"lm_head", "embed_tokens", "kv_b_proj", "wo_a"}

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
# Qwen4's, in shards. vLLM's model decodes it, in whatever type it is stored.
NGRAM_TABLE = re.compile(r".*\.ngram_embedding(\.shard_\d+)?")
_BARE = re.compile(r"(.*\bexperts\.(?:gate_up_proj|up_proj|down_proj|w13|w2))(_\w+)?")
_GRANITE = {"moe.input_linear.": "moe.experts.w13.", "moe.output_linear.": "moe.experts.w2."}


def split_name(tensor: str) -> tuple[str, str]:
    """A tensor's module, and its name in it. A 3-D tensor of experts may be a bare parameter."""
    for old, new in _GRANITE.items():
        tensor = tensor.replace(old, new)
    if bare := _BARE.fullmatch(tensor):
        ending = bare[2] or ""
        return bare[1], ending[1:] if ending.startswith(
            ("_bias", "_weight", "_input", "_activation")
        ) else f"weight{ending}"
    module, _, leaf = tensor.rpartition(".")
    return module, leaf


def stored_stack(tensor: str) -> str:
    """The name of the floats that a tensor of stacked experts was quantized from."""
    return (
        f"{tensor.rpartition('.')[0]}.weight"
        if any(old in tensor for old in _GRANITE)
        else split_name(tensor)[0]
    )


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
    if leaf in _ATTENTION:
        return Kind.ATTENTION
    if leaf in _LINEAR_ATTENTION and parents[-1:] == ["linear_attn"]:
        return Kind.LINEAR_ATTENTION
    in_a_layer = any(map(str.isdecimal, parents)) and not any(t in p for p in parents for t in _TOWERS)
    for kind, (owners, leaves) in _BY_PARENT.items() if in_a_layer else ():
        if leaf in leaves and (parents[-1] in owners or (kind is Kind.MLP and parents[-1].isdecimal())):
            return kind
    return Kind.OTHER


def needs_floats(module: str) -> bool:
    """Whether vLLM reads this module's weight for itself, or it is too sensitive for 8-bit inputs."""
    read = module.rpartition(".")[2] in _READ_AS_FLOATS or module.endswith(".indexer.wk")
    return read or kind_of_name(module) is Kind.ROUTER
