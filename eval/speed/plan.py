"""What can be measured, and how the work is cut into jobs of one process each."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from .backends import BACKENDS

Row = dict[str, Any]  # one line of a data file


class Experts(NamedTuple):
    hidden: int
    intermediate: int
    number: int
    top_k: int

    @property
    def weights_each(self) -> int:
        return 3 * self.hidden * self.intermediate


class Model(NamedTuple):
    """A Qwen3-MoE model, and the requests that it is timed on."""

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
TOKENS = (1, 8, 32, 128, 512, 2048, 8192)
ROUTINGS = {"even": 0.0, "skewed": 0.5}  # the standard deviation of the experts' popularity
MOE_COPIES = 2
MOE_SHAPES = {
    "qwen3-30b": Experts(2048, 768, 128, 8),
    "qwen3.5-35b": Experts(2048, 512, 256, 8),
    "deepseek-v3-tp8": Experts(7168, 256, 256, 8),
    "mixtral": Experts(4096, 14336, 8, 2),
    TINY: Experts(256, 256, 8, 2),
}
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
SHAPES: dict[str, dict[str, Any]] = {
    "moe": MOE_SHAPES,
    "dense": DENSE_SHAPES,
    "norm": NORM_SHAPES,
    "engine": MODELS,
}

_INT4_PEERS = "humming-w4a8-int8 humming-w4a8-fp8 humming-w4a16 cutlass-w4a8-fp8 marlin-w4a16"
# Those that fit in memory together start together, in this order.
DEFAULT_BACKENDS = {
    "moe": f"ours-int8 ours-fp8 ours-fp8-static ours-int8-triton {_INT4_PEERS} fp8-w8a8 bf16".split(),
    "dense": f"ours-int8 ours-fp8 ours-int8-triton {_INT4_PEERS} machete-w4a16".split(),
    "norm": [
        *("ours-int8", "ours-fp8", "ours-int8-router"),
        *("vllm-int8", "vllm-fp8", "vllm-int8-fused", "vllm-fp8-fused"),
    ],
    "engine": ["ours-int8", "ours-int8-unhoisted", "humming-w4a8-int8", "humming-w4a16", "cutlass-w4a8-fp8"],
}
_OFFERED = DEFAULT_BACKENDS | {"engine": [*DEFAULT_BACKENDS["moe"], "ours-int8-unhoisted"]}


@dataclass(frozen=True)
class Job:
    suite: str  # the module that does the work
    backend: str
    shapes: tuple[str, ...] = ()
    tokens: tuple[int, ...] = ()
    variants: tuple[str, ...] = ()  # the norm's back ends, which share a process
    folder: Path = Path()  # its own, for temporary files

    def __str__(self) -> str:
        return "-".join([self.suite, self.backend, *(self.shapes if self.suite == "engine" else ())])

    @property
    def samples(self) -> int:
        """How many it takes in turns with other jobs. A layer's time is the GPU's alone, and needs none."""
        return 7 if self.suite == "engine" else 0

    @property
    def gib(self) -> float:
        """A generous estimate of the GPU memory that it needs once prepared."""
        if self.suite == "moe":
            layers, rest = [(MOE_SHAPES[shape], MOE_COPIES) for shape in self.shapes], 8
        elif self.suite == "engine":
            layers, rest = [(MODELS[shape].experts, MODELS[shape].layers) for shape in self.shapes], 9
        else:
            return 6
        weights = sum(size.number * size.weights_each * count for size, count in layers)
        return weights * BACKENDS[self.backend].stored_bits / 8 / 2**30 + rest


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
    jobs = [Job("card", "ceilings")] if set(suites) != {"engine"} else []
    for suite in dict.fromkeys(suites):
        names = _choose(suite, backends, _OFFERED[suite]) or tuple(DEFAULT_BACKENDS[suite])
        real = tuple(size for size in SHAPES[suite] if not size.startswith(TINY))
        sizes = _choose(suite, shapes, list(SHAPES[suite])) or real
        if suite == "norm":
            jobs.append(Job(suite, "all", sizes, counts, names))
        elif suite == "engine":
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
