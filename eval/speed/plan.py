"""What can be measured, and how the work is cut into jobs of one process each."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from .backends import BACKENDS, GROUP, Backend

Row = dict[str, Any]  # one line of a data file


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
    """A Qwen3-MoE or gpt-oss model, and the requests that it is timed on."""

    experts: Experts
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    prefill: tuple[int, int]  # requests, and the tokens in each
    prompt: int  # tokens before decoding starts
    generated: int
    int4_attention: bool = False  # otherwise BF16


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
MOE_SUITES = {"moe": MOE_SHAPES, "mxfp4": MXFP4_SHAPES, "nvfp4": NVFP4_SHAPES}
DENSE_SHAPES = {  # outputs, inputs
    "llama3-8b-qkv": (6144, 4096),
    "llama3-8b-o": (4096, 4096),
    "llama3-8b-gate-up": (28672, 4096),
    "llama3-8b-down": (4096, 14336),
    TINY: (512, 256),
}
NORM_SHAPES = {"hidden-2048": 2048, "hidden-4096": 4096, "hidden-7168": 7168, TINY: 256}
MODELS = {
    "qwen3-30b": Model(MOE_SHAPES["qwen3-30b"], 48, 32, 4, 128, 151936, (32, 1024), 128, 64),
    TINY: Model(MOE_SHAPES[TINY], 2, 4, 2, 64, 512, (2, 32), 4, 4),
}
MODELS |= {f"{name}-int4-attention": model._replace(int4_attention=True) for name, model in MODELS.items()}
GPT_OSS_MODELS = {
    "gpt-oss-20b": Model(
        MXFP4_SHAPES["gpt-oss-120b"]._replace(number=32), 24, 64, 8, 64, 201088, (32, 1024), 128, 64
    ),
    TINY: MODELS[TINY]._replace(experts=MXFP4_SHAPES[f"{TINY}-gpt-oss"]),
}
ENGINE_SUITES = {"engine": MODELS, "gpt-oss": GPT_OSS_MODELS}
SHAPES: dict[str, dict[str, Any]] = {
    **MOE_SUITES,
    "dense": DENSE_SHAPES,
    "norm": NORM_SHAPES,
    **ENGINE_SUITES,
}

_INT4_PEERS = "humming-w4a8-int8 humming-w4a8-fp8 humming-w4a16 cutlass-w4a8-fp8 marlin-w4a16"
_MXFP4_PEERS = "humming-w4a8-int8 humming-w4a8-fp8 humming-w4a16 triton-w4a16"
# Those that fit in memory together start together, in this order.
DEFAULT_BACKENDS = {
    "moe": f"ours-int8 ours-fp8 ours-fp8-static ours-int8-triton {_INT4_PEERS} fp8-w8a8 bf16".split(),
    "mxfp4": f"ours-int8 ours-fp8 {_MXFP4_PEERS} marlin-w4a16 flashinfer-w4a16".split(),
    "nvfp4": ["ours-int8", "ours-fp8", "humming-w4a16", "marlin-w4a16"],
    "dense": f"ours-int8 ours-fp8 ours-int8-triton {_INT4_PEERS} machete-w4a16".split(),
    "norm": [
        *("ours-int8", "ours-fp8", "ours-int8-router"),
        *("vllm-int8", "vllm-fp8", "vllm-int8-fused", "vllm-fp8-fused"),
    ],
    "engine": ["ours-int8", "ours-int8-unhoisted", "humming-w4a8-int8", "humming-w4a16", "cutlass-w4a8-fp8"],
    "gpt-oss": ["ours-int8", "stock", "humming-w4a8-fp8"],
}
_OFFERED = DEFAULT_BACKENDS | {"engine": [*DEFAULT_BACKENDS["moe"], "ours-int8-unhoisted"]}
_OFFERED["gpt-oss"] = [*DEFAULT_BACKENDS["mxfp4"], "stock", "ours-int8-unhoisted"]


@dataclass(frozen=True)
class Job:
    suite: str
    backend: str
    shapes: tuple[str, ...] = ()
    tokens: tuple[int, ...] = ()
    variants: tuple[str, ...] = ()  # the norm's back ends, which share a process
    folder: Path = Path()  # its own, for temporary files

    def __str__(self) -> str:
        return "-".join([self.suite, self.backend, *(self.shapes if self.suite in ENGINE_SUITES else ())])

    @property
    def module(self) -> str:
        """The one that does the work."""
        return "moe" if self.suite in MOE_SUITES else "engine" if self.suite in ENGINE_SUITES else self.suite

    @property
    def setting(self) -> Backend:
        """The back end, with the weights of this suite."""
        form = {"mxfp4": "mxfp4", "gpt-oss": "mxfp4", "nvfp4": "nvfp4"}.get(self.suite, "int4")
        return replace(BACKENDS[self.backend], form=form)

    @property
    def samples(self) -> int:
        """How many it takes in turns with other jobs. A layer's time is the GPU's alone, and needs none."""
        return 7 if self.suite in ENGINE_SUITES else 0

    @property
    def gib(self) -> float:
        """A generous estimate of the GPU memory that it needs once prepared."""
        if self.suite in MOE_SUITES:
            layers, rest = [(MOE_SUITES[self.suite][shape], MOE_COPIES) for shape in self.shapes], 8
        elif self.suite in ENGINE_SUITES:
            models = [ENGINE_SUITES[self.suite][shape] for shape in self.shapes]
            layers, rest = [(model.experts, model.layers) for model in models], 9
        else:
            return 6
        weights = sum(size.number * size.weights_each * count for size, count in layers)
        return weights * self.setting.stored_bits / 8 / 2**30 + rest


def make_jobs(
    suites: Sequence[str], backends: Sequence[str], shapes: Sequence[str], tokens: Sequence[int]
) -> list[Job]:
    """Each suite takes the back ends and shapes that it knows; none given means its defaults."""
    _check_names("suite", suites, list(SHAPES))
    _check_names("back end", backends, [name for suite in suites for name in _OFFERED[suite]])
    _check_names("shape", shapes, [name for suite in suites for name in SHAPES[suite]])
    if min(tokens) < 1:
        raise ValueError("token counts must be positive")
    counts = tuple(sorted(set(tokens), reverse=True))
    jobs = [Job("card", "ceilings")] if set(suites) - ENGINE_SUITES.keys() else []
    for suite in dict.fromkeys(suites):
        names = _choose(suite, backends, _OFFERED[suite]) or tuple(DEFAULT_BACKENDS[suite])
        real = tuple(size for size in SHAPES[suite] if not size.startswith(TINY))
        sizes = _choose(suite, shapes, list(SHAPES[suite])) or real
        if suite == "norm":
            jobs.append(Job(suite, "all", sizes, counts, names))
        elif suite in ENGINE_SUITES:
            jobs += [Job(suite, name, (size,)) for size in sizes for name in names]
        else:
            jobs += [Job(suite, name, sizes, counts) for name in names]
    return jobs


def _check_names(what: str, given: Sequence[str], known: list[str]) -> None:
    for name in given:
        if name not in known:
            raise ValueError(f"unknown {what} {name!r}; choose from {', '.join(dict.fromkeys(known))}")


def _choose(suite: str, given: Sequence[str], known: list[str]) -> tuple[str, ...]:
    chosen = tuple(name for name in dict.fromkeys(given) if name in known)
    if given and not chosen:
        raise ValueError(f"{suite} has none of {', '.join(given)}; it has {', '.join(known)}")
    return chosen
