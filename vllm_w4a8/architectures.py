"""What the plugin must know about a family of models and cannot read off one. Most need no row here."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

NORMS = ATTENTION_NORM, MLP_NORM = "input_layernorm", "post_attention_layernorm"

_NATIVE, _TRANSFORMERS = "vllm.model_executor.models", "transformers.models"


@dataclass(frozen=True)
class Readers:
    """The layers that a norm feeds, by their paths in the decoder layer."""

    paths: tuple[str, ...]
    alone: bool = True  # nothing else reads the norm's output but its shape, or a router
    # A router that the model's code calls on the experts' input, and whose logits only the experts read.
    router: str | None = None


_QKV, _GATE_UP = (Readers(("self_attn.qkv_proj",)),), (Readers(("mlp.gate_up_proj",)),)
_MOE = (Readers(("mlp.experts",)), *_GATE_UP)
_SPARSE_MOE = (Readers(("block_sparse_moe.experts",), router="block_sparse_moe.gate"),)
_GLM_MOE = (Readers(("mlp.experts",), router="mlp.gate"), *_GATE_UP)
_HYBRID = (*_QKV, Readers(("linear_attn.in_proj_qkvz",), alone=False))
_LATENT = (
    *_QKV,
    Readers(("self_attn.fused_qkv_a_proj",), alone=False),
    Readers(("self_attn.q_a_proj", "self_attn.kv_a_proj_with_mqa"), alone=False),
    Readers(("self_attn.q_proj", "self_attn.kv_a_proj_with_mqa"), alone=False),
)


@dataclass(frozen=True)
class Hoist:
    """A decoder layer whose code has been read for what uses its norms' outputs."""

    classes: tuple[str, ...]  # subclasses do not count
    norms: Mapping[str, tuple[Readers, ...]]  # of each norm's readers, the first that a layer has count
    fuses_all_reduce: bool = False  # with tensor parallelism, its own code does the norms' work


def _decoder(*classes: str, attention: tuple[Readers, ...] = _QKV, mlp: tuple[Readers, ...] = _MOE) -> Hoist:
    """With the usual two norms."""
    return Hoist(classes, {ATTENTION_NORM: attention, MLP_NORM: mlp})


@dataclass(frozen=True)
class Naming:
    """For the quantizer: how checkpoints name what transformers' modules hold."""

    renames: Mapping[str, str] = field(default_factory=dict)  # a parameter's prefix -> the checkpoint's
    projections: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")  # of one stored expert
    norm_offset: float = 0.0  # its norms multiply by this plus their weight

    def stored(self, name: str) -> str:
        for prefix, stored in self.renames.items():
            if name.startswith(prefix):
                return stored + name.removeprefix(prefix)
        return name


@dataclass(frozen=True)
class Architecture:
    hoist: Hoist | None = None
    naming: Naming | None = None  # None: the quantizer finds it, and cannot smooth this model
    # The projections that vLLM's loader reorders as if they were floats. Headers show this of any model,
    # so it counts where there are none.
    reordered: tuple[str, ...] = ()
    reorders_packed: tuple[str, ...] = ()  # the quantized tensors that it reorders rightly too


def _transformers(model_type: str, name: str) -> str:
    return f"{_TRANSFORMERS}.{model_type}.modeling_{model_type}.{name}"


_DEEPSEEK = _decoder(f"{_NATIVE}.deepseek_v2.DeepseekV2DecoderLayer", attention=_LATENT)
_DEEPSEEK_V32 = replace(
    _decoder("vllm.models.deepseek_v32.nvidia.model.DeepseekV32DecoderLayer", attention=_LATENT),
    fuses_all_reduce=True,
)
_QWEN3_5 = _decoder(
    f"{_NATIVE}.qwen3_5.Qwen3_5DecoderLayer",
    "vllm.models.qwen3_5.nvidia.model.Qwen3_5DecoderLayer",
    attention=_HYBRID,
)
_GEMMA4 = Hoist(
    (f"{_NATIVE}.gemma4.Gemma4DecoderLayer",),
    {
        ATTENTION_NORM: (*_QKV, Readers(("self_attn.q_proj",))),
        "pre_feedforward_layernorm": _GATE_UP,
        "pre_feedforward_layernorm_2": (Readers(("experts",)),),
    },
)
_GPT_OSS = _decoder(
    f"{_NATIVE}.gpt_oss.TransformerBlock",
    attention=(Readers(("attn.qkv_proj",)),),
    mlp=(Readers(("mlp.experts",), router="mlp.router"),),
)
_NEMOTRON = Hoist(
    tuple(
        f"{module}.NemotronH{mixer}DecoderLayer"
        for module in (f"{_NATIVE}.nemotron_h", "vllm.models.nemotron_h.common.model")
        for mixer in ("MoE", "MLP", "Attention", "Mamba")
    ),
    {
        "norm": (
            Readers(("mixer.experts",), router="mixer.gate"),
            Readers(("mixer.up_proj",)),
            Readers(("mixer.qkv_proj",)),
            Readers(("mixer.in_proj",), alone=False),
        )
    },
)
# Some of these models multiply the second norm's output before the MLP reads it.
_MISTRAL = _decoder(
    f"{_NATIVE}.mistral.MistralDecoderLayer", mlp=(Readers(("mlp.gate_up_proj",), alone=False),)
)
_GRANITE_NAMES = {
    "block_sparse_moe.experts.gate_up_proj": "block_sparse_moe.input_linear.weight",
    "block_sparse_moe.experts.down_proj": "block_sparse_moe.output_linear.weight",
    "block_sparse_moe.router.weight": "block_sparse_moe.router.layer.weight",
}

# By the `model_type` of the text model.
ARCHITECTURES = {
    "bloom": Architecture(reordered=("query_key_value",)),
    "deepseek_v2": Architecture(_DEEPSEEK),
    "deepseek_v3": Architecture(_DEEPSEEK, Naming()),
    "deepseek_v32": Architecture(_DEEPSEEK_V32),
    "falcon": Architecture(reordered=("query_key_value",)),
    "gemma4_text": Architecture(_GEMMA4),
    "glm4_moe": Architecture(_decoder(f"{_NATIVE}.glm4_moe.Glm4MoeDecoderLayer", mlp=_GLM_MOE)),
    "glm4_moe_lite": Architecture(
        _decoder(f"{_NATIVE}.glm4_moe_lite.Glm4MoeLiteDecoderLayer", attention=_LATENT, mlp=_GLM_MOE)
    ),
    "gpt_oss": Architecture(_GPT_OSS),
    "granitemoe": Architecture(
        _decoder(f"{_NATIVE}.granitemoe.GraniteMoeDecoderLayer", mlp=_SPARSE_MOE), Naming(_GRANITE_NAMES)
    ),
    "llama": Architecture(_decoder(_transformers("llama", "LlamaDecoderLayer"), mlp=_GATE_UP), Naming()),
    "llama4_text": Architecture(
        reordered=("q_proj", "k_proj", "wq", "wk"), reorders_packed=("weight_packed", "weight_scale")
    ),
    "minimax_m2": Architecture(_decoder(f"{_NATIVE}.minimax_m2.MiniMaxM2DecoderLayer", mlp=_SPARSE_MOE)),
    "mistral": Architecture(_MISTRAL),
    "mixtral": Architecture(
        _decoder(f"{_NATIVE}.mixtral.MixtralDecoderLayer", mlp=_SPARSE_MOE),
        Naming({"mlp.": "block_sparse_moe."}, ("w1", "w3", "w2")),
    ),
    "nemotron_h": Architecture(_NEMOTRON),
    "olmoe": Architecture(_decoder(_transformers("olmoe", "OlmoeDecoderLayer")), Naming()),
    "qwen2_moe": Architecture(_decoder(_transformers("qwen2_moe", "Qwen2MoeDecoderLayer"))),
    "qwen3": Architecture(_decoder(f"{_NATIVE}.qwen3.Qwen3DecoderLayer", mlp=_GATE_UP), Naming()),
    "qwen3_5_moe_text": Architecture(_QWEN3_5, Naming(norm_offset=1.0)),
    "qwen3_5_text": Architecture(_QWEN3_5),
    "qwen3_moe": Architecture(_decoder(f"{_NATIVE}.qwen3_moe.Qwen3MoeDecoderLayer"), Naming()),
    "qwen3_next": Architecture(_decoder(f"{_NATIVE}.qwen3_next.Qwen3NextDecoderLayer", attention=_HYBRID)),
}

# Other model types are built from these decoder layers too, so the hoist goes by the class.
HOISTS = {name: row.hoist for row in ARCHITECTURES.values() if row.hoist for name in row.hoist.classes}
NAMINGS = {model_type: row.naming for model_type, row in ARCHITECTURES.items() if row.naming}
# Routing methods that are a renormalized softmax times a scale for each expert, with the name of the scales.
SCALED_SOFTMAX = {f"{_NATIVE}.gemma4.Gemma4Router.routing_function": "per_expert_scale"}
