"""Which back ends each suite takes, and how the work is cut into jobs of one process each."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from .backends import BACKENDS, Backend
from .shapes import AMPERE_SUITES, DENSE_SUITES, ENGINE_SUITES, MOE_COPIES, MOE_SUITES, SHAPES, TINY, Model

Row = dict[str, Any]  # one line of a data file

ROUNDS = 7
CAPABILITY = "W4A8_CAPABILITY"  # makes the plugin run an older generation's code

_INT4_PEERS = "humming-w4a8-int8 humming-w4a8-fp8 humming-w4a16 cutlass-w4a8-fp8 marlin-w4a16"
_MXFP4_PEERS = "humming-w4a8-int8 humming-w4a8-fp8 humming-w4a16 triton-w4a16"
_AMPERE = ["ours-int8", "humming-w4a8-int8", "humming-w4a16", "marlin-w4a16"]
_ENGINES = [
    *("ours-int8", "stock", "humming-w4a8-int8"),
    *("ours-int8-8bit", "stock-fp8-attention", "humming-w4a8-int8-fp8-attention"),
]
# Those that fit in memory together start together, in this order.
DEFAULT_BACKENDS = {
    "moe": f"ours-int8 ours-fp8 ours-fp8-static ours-int8-triton {_INT4_PEERS} fp8-w8a8 bf16".split(),
    "untuned": f"ours-int8 ours-fp8 {_INT4_PEERS} fp8-w8a8".split(),
    "mxfp4": f"ours-int8 ours-fp8 {_MXFP4_PEERS} marlin-w4a16 flashinfer-w4a16".split(),
    "nvfp4": ["ours-int8", "ours-fp8", "humming-w4a16", "marlin-w4a16"],
    "dense": f"ours-int8 ours-fp8 ours-int8-triton {_INT4_PEERS} machete-w4a16".split(),
    "norm": [
        *("ours-int8", "ours-fp8", "ours-int8-router"),
        *("vllm-int8", "vllm-fp8", "vllm-int8-fused", "vllm-fp8-fused"),
    ],
    **dict.fromkeys(AMPERE_SUITES, _AMPERE),
    **dict.fromkeys(ENGINE_SUITES, _ENGINES),
    "gpt-oss": ["ours-int8", "stock", "humming-w4a8-fp8"],
}
_OFFERED = DEFAULT_BACKENDS | {
    **{key: [*_AMPERE, "ours-int8-triton", "ours-fp8", "humming-w4a8-fp8"] for key in AMPERE_SUITES},
    **{key: [*DEFAULT_BACKENDS["moe"], *_ENGINES, "ours-int8-unhoisted"] for key in ENGINE_SUITES},
    "gpt-oss": [*DEFAULT_BACKENDS["mxfp4"], "stock", "ours-int8-unhoisted"],
}


@dataclass(frozen=True)
class Job:
    suite: str
    backend: str
    shapes: tuple[str, ...] = ()
    tokens: tuple[int, ...] = ()
    variants: tuple[str, ...] = ()  # the norm's back ends, which share a process
    rounds: int = 0  # samples in turns with other jobs. A layer's time is the GPU's alone, and needs none
    capability: str | None = None  # such as "8.0": a newer card is to run that generation's code
    folder: Path = Path()  # its own, for temporary files

    def __str__(self) -> str:
        return "-".join([self.suite, self.backend, *(self.shapes if self.suite in ENGINE_SUITES else ())])

    @property
    def module(self) -> str:
        """The one that does the work."""
        modules = dict.fromkeys(MOE_SUITES, "moe") | dict.fromkeys(DENSE_SUITES, "dense")
        return "engine" if self.suite in ENGINE_SUITES else modules.get(self.suite, self.suite)

    @property
    def model(self) -> Model:
        """An engine's."""
        return ENGINE_SUITES[self.suite][self.shapes[0]]

    @property
    def setting(self) -> Backend:
        """The back end, with the weights and kernels of this suite."""
        form = {"mxfp4": "mxfp4", "gpt-oss": "mxfp4", "nvfp4": "nvfp4"}.get(self.suite, "int4")
        backend = replace(BACKENDS[self.backend], form=form)
        if self.suite in AMPERE_SUITES and backend.kernel is None:
            return replace(backend, options={"kernels": "ampere"} | backend.options)
        return replace(backend, attention=self.suite in ENGINE_SUITES and self.model.int4_attention)

    @property
    def environment(self) -> dict[str, str]:
        """What its process must have before it imports vLLM or the plugin."""
        if self.backend not in BACKENDS:
            return {}
        variables = self.setting.environment(experts=self.suite not in DENSE_SUITES)
        if self.capability and self.setting.kernel is None:
            variables[CAPABILITY] = self.capability
        elif self.capability:
            variables["TRITON_OVERRIDE_ARCH"] = sm_name(self.capability).replace("_", "")
        return variables

    @property
    def gib(self) -> float:
        """A generous estimate of the GPU memory that it needs once prepared."""
        if self.suite in ENGINE_SUITES:
            return _engine_bytes(self.model, self.setting.stored_bits) / 2**30 + 3.5
        if self.suite not in MOE_SUITES:
            return 6
        sizes = [MOE_SUITES[self.suite][shape] for shape in self.shapes]
        weights = MOE_COPIES * sum(size.number * size.weights_each for size in sizes)
        return weights * self.setting.stored_bits / 8 / 2**30 + 8


def sm_name(capability: str) -> str:
    return f"sm_{capability.replace('.', '')}"


def _engine_bytes(model: Model, bits: float) -> float:
    """Weights and cache. Loading and the reference take three more layers' experts for a while."""
    experts = (model.layers + 3) * model.experts.number * model.experts.weights_each
    others = sum(n * k for layer in range(model.layers) for n, k in model.projections(layer).values())
    others += 2 * model.vocabulary * model.experts.hidden
    return experts * bits / 8 + 2 * others + model.cache_bytes


def applies(suite: str, backend: str, shape: str) -> bool:
    """Attention that is stored as INT4 cannot be given 8 bits."""
    model = ENGINE_SUITES.get(suite, {}).get(shape)
    return not (model and model.int4_attention and BACKENDS[backend].eight_bits)


def make_jobs(
    suites: Sequence[str],
    backends: Sequence[str],
    shapes: Sequence[str],
    tokens: Sequence[int],
    rounds: int = ROUNDS,
    capability: str | None = None,
) -> list[Job]:
    """Each suite takes the back ends and shapes that it knows; none given means its defaults."""
    _check_names("suite", suites, list(SHAPES))
    _check_names("back end", backends, [name for suite in suites for name in _OFFERED[suite]])
    _check_names("shape", shapes, [name for suite in suites for name in SHAPES[suite]])
    if min(*tokens, rounds) < 1:
        raise ValueError("token counts and rounds must be positive")
    counts = tuple(sorted(set(tokens), reverse=True))
    jobs = [Job("card", "ceilings")] if set(suites) - ENGINE_SUITES.keys() else []
    for suite in dict.fromkeys(suites):
        names = _choose(suite, backends, _OFFERED[suite]) or tuple(DEFAULT_BACKENDS[suite])
        real = tuple(size for size in SHAPES[suite] if not size.startswith(TINY))
        sizes = _choose(suite, shapes, list(SHAPES[suite])) or real
        if suite == "norm":
            jobs.append(Job(suite, "all", sizes, counts, names))
        elif suite in ENGINE_SUITES:
            pairs = [(name, size) for size in sizes for name in names if applies(suite, name, size)]
            if not pairs:
                raise ValueError(f"{', '.join(names)} cannot give 8 bits to attention that is stored as INT4")
            jobs += [Job(suite, name, (size,), rounds=rounds) for name, size in pairs]
        else:
            older = capability if suite in AMPERE_SUITES else None
            jobs += [Job(suite, name, sizes, counts, capability=older) for name in names]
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
