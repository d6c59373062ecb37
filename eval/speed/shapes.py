"""The layers and models that can be measured, and the suites that they make up."""

from typing import Any, NamedTuple

from .backends import GROUP


class Router(NamedTuple):
    """All renormalize the weights of the experts that they choose."""

    scoring: str = "softmax"  # "sigmoid" and "sqrtsoftplus" come with a bias for the choice
    groups: tuple[int, int] | None = None  # how many, and how many of them are chosen
    scale: float = 1.0
    gemma: bool = False  # vLLM's own function for Gemma 4, which is a softmax

    @property
    def biased(self) -> bool:
        return self.scoring != "softmax"


class Experts(NamedTuple):
    hidden: int
    intermediate: int
    number: int
    top_k: int
    form: str = "int4"
    activation: str = "silu"  # vLLM's name. gpt-oss's "swigluoai" comes with biases
    limit: float | None = None  # of gate and up
    router: Router = Router()
    group: int = GROUP  # of INT4

    @property
    def gated(self) -> bool:
        return self.activation != "relu2_no_mul"

    @property
    def is_gpt_oss(self) -> bool:
        return self.activation == "swigluoai"

    @property
    def weights_each(self) -> int:
        return (2 + self.gated) * self.hidden * self.intermediate


class Model(NamedTuple):
    """A MoE model, and the requests that it is timed on."""

    family: str  # its `model_type`
    experts: Experts
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    rotary: float = 1.0  # the share of a head that RoPE turns
    shared: int = 0  # the shared expert's width
    linear_heads: tuple[int, int] | None = None  # of keys and values, where three layers in four are linear
    int4_attention: bool = False  # otherwise BF16
    prefill: tuple[int, int] = (32, 1024)  # requests, and the tokens in each
    prompt: int = 128  # tokens before decoding starts
    generated: int = 64

    def is_linear(self, layer: int) -> bool:
        return self.linear_heads is not None and layer % 4 != 3

    def projections(self, layer: int) -> dict[str, tuple[int, int]]:
        """The outputs and inputs of a layer's large linears besides the experts, by a checkpoint's names."""
        hidden, queries, keys = (
            self.experts.hidden,
            self.heads * self.head_size,
            self.kv_heads * self.head_size,
        )
        gated = self.family == QWEN3_5  # its queries come with a gate for the output
        sizes = {
            "self_attn.q_proj": (queries * (1 + gated), hidden),
            "self_attn.k_proj": (keys, hidden),
            "self_attn.v_proj": (keys, hidden),
            "self_attn.o_proj": (hidden, queries),
        }
        if self.linear_heads and self.is_linear(layer):
            keys, values = (count * LINEAR_HEAD_SIZE for count in self.linear_heads)
            sizes = {
                "linear_attn.in_proj_qkv": (2 * keys + values, hidden),
                "linear_attn.in_proj_z": (values, hidden),
                "linear_attn.out_proj": (hidden, values),
            }
        if self.shared:
            sizes |= {f"{self.shared_name}.{leaf}_proj": (self.shared, hidden) for leaf in ("gate", "up")}
            sizes[f"{self.shared_name}.down_proj"] = hidden, self.shared
        return sizes

    @property
    def shared_name(self) -> str:
        return "mlp.shared_experts" if self.family == GLM else "mlp.shared_expert"

    @property
    def router_name(self) -> str:
        return "mlp.router" if self.family == GPT_OSS else "mlp.gate"

    @property
    def cache_bytes(self) -> int:
        """Enough for a batch. Beside linear attention each layer's page is a padded float32 state."""
        if self.linear_heads:
            return BATCH * self.layers * self.linear_heads[1] * LINEAR_HEAD_SIZE**2 * 5
        tokens = BATCH * (self.prompt + self.generated + 16) + STEP_TOKENS
        return tokens * self.layers * 4 * self.kv_heads * self.head_size


QWEN3, QWEN3_5, GLM, GPT_OSS = "qwen3_moe", "qwen3_5_moe_text", "glm4_moe", "gpt_oss"
LINEAR_HEAD_SIZE = 128
BATCH, STEP_TOKENS = 64, 8192  # the most requests, and the most tokens, in an engine's step
TINY = "tiny"  # a shape for trying the benchmark itself, in CPU mode too
TOKENS = (1, 4, 8, 16, 32, 128, 512, 2048, 8192)
ROUTINGS = {"even": 0.0, "skewed": 0.5}  # the standard deviation of the experts' popularity
MOE_COPIES = 2
MOE_SHAPES = {
    "qwen3-30b": Experts(2048, 768, 128, 8),
    "qwen3.5-35b": Experts(2048, 512, 256, 8),
    "deepseek-v3-tp8": Experts(7168, 256, 256, 8, router=Router("sigmoid", (8, 4), 2.5)),
    "kimi-k2-tp8": Experts(7168, 256, 384, 8, router=Router("sigmoid", (1, 1), 2.827), group=32),
    "glm-4.5-air": Experts(4096, 1408, 128, 8, router=Router("sigmoid", (1, 1))),
    "gemma-4-26b": Experts(2816, 704, 128, 8, activation="gelu_tanh", router=Router(gemma=True), group=64),
    "nemotron-3-nano": Experts(
        2688, 1856, 128, 6, activation="relu2_no_mul", router=Router("sigmoid", (1, 1), 2.5), group=64
    ),
    "mixtral": Experts(4096, 14336, 8, 2),
    TINY: Experts(256, 256, 8, 2),
    f"{TINY}-grouped": Experts(256, 96, 16, 3, router=Router("sigmoid", (4, 2), 2.5), group=32),
    f"{TINY}-gemma": Experts(256, 192, 8, 2, activation="gelu_tanh", router=Router(gemma=True), group=64),
}
UNTUNED_SHAPES = {  # no tuning file has them, and no heuristic was fitted to them
    "qwen3-235b-tp4": Experts(4096, 384, 128, 8),
    "qwen3.5-397b-tp4": Experts(4096, 256, 512, 10),
    "minimax-m2-tp4": Experts(3072, 384, 256, 8, router=Router("sigmoid")),
    "glm-4.7-flash": Experts(2048, 1536, 64, 4, router=Router("sigmoid", (1, 1), 1.8)),
    "granite-1b": Experts(1024, 512, 32, 8),
    TINY: MOE_SHAPES[TINY]._replace(router=Router("sigmoid")),
}
MXFP4_SHAPES = {
    "gpt-oss-120b": Experts(2880, 2880, 128, 4, "mxfp4", "swigluoai", 7.0),
    "deepseek-v4-flash": Experts(
        4096, 2048, 256, 6, "mxfp4", limit=10.0, router=Router("sqrtsoftplus", scale=1.5)
    ),
    TINY: Experts(256, 256, 8, 2, "mxfp4", limit=1.0, router=Router("sqrtsoftplus", scale=1.5)),
    f"{TINY}-gpt-oss": Experts(256, 160, 8, 2, "mxfp4", "swigluoai", 7.0),
}
NVFP4_SHAPES = {
    "qwen3.5-35b": MOE_SHAPES["qwen3.5-35b"]._replace(form="nvfp4"),
    "nemotron-3-nano": MOE_SHAPES["nemotron-3-nano"]._replace(form="nvfp4"),
    TINY: Experts(256, 176, 8, 2, "nvfp4", "relu2_no_mul"),
}
MOE_SUITES = {
    "moe": MOE_SHAPES,
    "untuned": UNTUNED_SHAPES,
    "mxfp4": MXFP4_SHAPES,
    "nvfp4": NVFP4_SHAPES,
    "ampere-moe": MOE_SHAPES,
}
DENSE_SHAPES = {  # outputs, inputs
    "llama3-8b-qkv": (6144, 4096),
    "llama3-8b-o": (4096, 4096),
    "llama3-8b-gate-up": (28672, 4096),
    "llama3-8b-down": (4096, 14336),
    TINY: (512, 256),
}
DENSE_SUITES = {"dense": DENSE_SHAPES, "ampere-dense": DENSE_SHAPES}
AMPERE_SUITES = "ampere-moe", "ampere-dense"
NORM_SHAPES = {"hidden-2048": 2048, "hidden-4096": 4096, "hidden-7168": 7168, TINY: 256}
_TINY_MODEL = Model(QWEN3, MOE_SHAPES[TINY], 2, 4, 2, 64, 512, prefill=(2, 32), prompt=16, generated=8)
QWEN3_MODELS = {"qwen3-30b": Model(QWEN3, MOE_SHAPES["qwen3-30b"], 48, 32, 4, 128, 151936), TINY: _TINY_MODEL}
QWEN3_MODELS |= {
    f"{name}-int4-attention": model._replace(int4_attention=True) for name, model in QWEN3_MODELS.items()
}
QWEN3_5_MODELS = {
    "qwen3.5-35b": Model(
        QWEN3_5, MOE_SHAPES["qwen3.5-35b"], 40, 16, 2, 256, 248320, 0.25, shared=512, linear_heads=(16, 32)
    ),
    TINY: _TINY_MODEL._replace(family=QWEN3_5, rotary=0.25, shared=128),  # CPU mode lacks linear attention
    f"{TINY}-hybrid": _TINY_MODEL._replace(
        family=QWEN3_5, layers=4, rotary=0.25, shared=128, linear_heads=(2, 4)
    ),
}
_GLM = Model(GLM, MOE_SHAPES["glm-4.5-air"], 45, 96, 8, 128, 151552, 0.5, shared=1408)  # less its dense layer
GLM_MODELS = {
    # Three of these fit on 80 GB. The vocabulary shrinks too, so that the head keeps its share of a step.
    "glm-4.5-air-12-layers": _GLM._replace(layers=12, vocabulary=40448),
    "glm-4.5-air": _GLM,
    TINY: _TINY_MODEL._replace(
        family=GLM, experts=MOE_SHAPES[TINY]._replace(router=_GLM.experts.router), rotary=0.5, shared=256
    ),
}
GPT_OSS_MODELS = {
    "gpt-oss-20b": Model(GPT_OSS, MXFP4_SHAPES["gpt-oss-120b"]._replace(number=32), 24, 64, 8, 64, 201088),
    TINY: _TINY_MODEL._replace(family=GPT_OSS, experts=MXFP4_SHAPES[f"{TINY}-gpt-oss"]),
}
ENGINE_SUITES = {
    "engine": QWEN3_MODELS,
    "qwen3.5": QWEN3_5_MODELS,
    "glm": GLM_MODELS,
    "gpt-oss": GPT_OSS_MODELS,
}
SHAPES: dict[str, dict[str, Any]] = {**MOE_SUITES, **DENSE_SUITES, "norm": NORM_SHAPES, **ENGINE_SUITES}
