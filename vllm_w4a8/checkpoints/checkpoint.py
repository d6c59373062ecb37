"""A checkpoint: its format's reader, held against the tensors that are really there."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch

from ..errors import NAME, damaged, refuse
from .formats import format_name, format_of
from .formats.scaled import SCALES
from .fp8_source import is_plain_fp8
from .headers import Header, Headers
from .names import EXPERT, NGRAM_TABLE, Kind, kind_of_name, needs_floats, split_name, stored_stack
from .scheme import Delegated, Matrix, Role, Scheme, is_wide_float
from .stacked_experts import StackedExperts, by_module, is_float, surplus

CACHE_SCALES = {f"{x}_{what}" for x in "qkv" for what in ("scale", "zero_point")}
CACHE_SCALES |= {"kv_scale", "prob_scale", "output_scale"}
BESIDE_ANY_WEIGHT = {"bias", "e_score_correction_bias", *CACHE_SCALES}
_VALUES = ("weight", "weight_packed", "weight_blocks", "qweight")
_ANY_LINEAR = "model.layers.0.self_attn.o_proj"
_ANY_EXPERT = "model.layers.3.mlp.experts.0.down_proj"


class Checkpoint:
    """Where a config and the tensors disagree on what is quantized, the tensors are right.

    Without `headers`, as with dummy weights, the config decides. Nothing here changes once it is made.
    """

    def __init__(self, declared: dict[str, Any] | None, headers: Headers | None = None) -> None:
        """`declared` is the `quantization_config`, or None for floats."""
        self.declared, self.headers = declared, headers or {}
        self.format = None if declared is None else format_of(declared, self.headers)
        self.stored = by_module(self.headers)
        self.stacks = StackedExperts(self.format, self.stored)
        self.modules: dict[str, dict[str, Header]] = {}  # with the stacks cut up
        self.origins: dict[str, str] = {}  # of the modules that are pieces of another
        for module, tensors in self.stored.items():
            self._add(module, tensors)
        if self.format:
            self._check_some_expert_is_quantized()
        for module in () if self.format else packed_modules(self.headers):
            raise ValueError(f"{NAME}: {module} is quantized, but config.json has no quantization_config")

    @property
    def format_name(self) -> str:
        return "unquantized" if self.declared is None else format_name(self.declared)

    def _add(self, module: str, tensors: dict[str, Header]) -> None:
        if module not in self.stacks.modules:
            self.modules.setdefault(module, {}).update(tensors)
            return
        for leaf, header in tensors.items():
            for piece, part in self.stacks.pieces(module, leaf, torch.empty(header.shape, device="meta")):
                self.modules.setdefault(piece, {})[leaf] = Header(header.dtype, tuple(part.shape))
                if tensors.keys() != {"input_scale"}:
                    self.origins[piece] = module

    def _check_some_expert_is_quantized(self) -> None:
        assert self.format
        experts = [module for module in self.modules if EXPERT.fullmatch(module)]
        if experts and all(is_float(self.modules[m]) and self.format.covers(m) for m in experts):
            refuse(
                f"a config that quantizes the experts, but only float tensors for them, such as {experts[0]}",
                "The quantizer skipped them: quantize again, or serve the unquantized model under this flag.",
            )

    def scheme_of(self, module: str) -> Scheme | Delegated | None:
        """How one of the checkpoint's modules is stored. None means as floats, or as the model takes it."""
        if self.format is None or NGRAM_TABLE.fullmatch(module):
            return None
        if module in self.modules:
            quantized = not is_float(self.modules[module])
        else:
            quantized = self.format.covers(module) and not needs_floats(module)
        return self.format.scheme(self.origins.get(module, module)) if quantized else None

    @cached_property
    def has_fp8_experts(self) -> bool:
        """All that are quantized, that is. Beside 4-bit experts, FP8 ones were kept so on purpose."""
        experts = filter(EXPERT.fullmatch, self.modules or [_ANY_EXPERT])
        schemes = [scheme for scheme in map(self.scheme_of, experts) if scheme]
        return bool(schemes) and all(map(is_plain_fp8, schemes))

    def ngram_table_type(self) -> str | None:
        """By vLLM's name, if there is such a table and it is quantized."""
        shards = (self.modules[module] for module in filter(NGRAM_TABLE.fullmatch, self.modules))
        dtype = next((tensors["weight"].dtype for tensors in shards if "weight" in tensors), None)
        return {torch.float8_e4m3fn: "float8_e4m3fn", torch.uint8: "nvfp4"}.get(dtype) if dtype else None

    def block_scheme(self) -> Delegated | None:
        """That of the first linear in block FP8."""
        linears = (module for module in self.modules or [_ANY_LINEAR] if not EXPERT.fullmatch(module))
        return next((s for s in map(self.scheme_of, linears) if isinstance(s, Delegated) and s.blocked), None)

    def float_name(self, stack: str) -> str:
        """What a module of stacked experts was called while it was one tensor of floats."""
        return stored_stack(next(name for name in self.headers if split_name(name)[0] == stack))

    def shape_of(self, module: str) -> tuple[int, ...]:
        """That of a quantized module's weight, by its own tensors. Packing may round its sizes up."""
        scheme, tensors = self.scheme_of(module), self.modules[module]
        assert scheme
        if isinstance(scheme, Delegated):
            return _delegated_shape(module, scheme, tensors)
        self._check_names(module, scheme)
        codes, scales = scheme.kept(Role.CODES), scheme.kept(Role.SCALES)
        assert codes and scales
        sizes = []
        for spec, axis in (scales, 0), (codes, 1):
            shape = tensors[spec.name].shape
            if spec.in_groups and len(shape) == 3:
                shape = shape[0], shape[1] * shape[2]
            if len(shape) != 2 or 0 in shape:
                damaged(f"{module}.{spec.name} is not a matrix: {list(shape)}")
            sizes.append(shape[axis ^ spec.transposed] * spec.packing[axis])
        return tuple(sizes)

    def check_tensors(self, module: str, scheme: Scheme, matrix: Matrix) -> None:
        """Hold the names, types and shapes of a 4-bit module's tensors against its scheme."""
        self._check_names(module, scheme)
        tensors = self.modules[module]
        for spec in scheme.tensors:
            try:
                if spec.name in tensors:
                    spec.check(*tensors[spec.name], matrix)
            except ValueError as error:
                damaged(f"cannot load {module}.{spec.name}: {error}")

    def _check_names(self, module: str, scheme: Scheme) -> None:
        tensors = self.modules[module]
        for spec in scheme.tensors:
            if spec.required and spec.name not in tensors:
                damaged(f"the checkpoint lacks {module}.{spec.name}")
        for leaf in sorted(tensors.keys() - BESIDE_ANY_WEIGHT - {spec.name for spec in scheme.tensors}):
            surplus(module, leaf)


def packed_modules(headers: Headers) -> list[str]:
    """The projections that do not hold floats."""
    narrow = (split_name(name) for name, header in headers.items() if not is_wide_float(header.dtype))
    return [module for module, leaf in narrow if leaf in _VALUES and kind_of_name(module) is not Kind.OTHER]


def _delegated_shape(module: str, scheme: Delegated, tensors: Mapping[str, Header]) -> tuple[int, ...]:
    """Every scheme that stays with vLLM has values, packed along K if at all, and their scales."""
    leaf = next((leaf for leaf in _VALUES if leaf in tensors), None)
    if leaf is None or len(tensors[leaf].shape) < 2:
        damaged(f"the checkpoint lacks the weight of {module}")
    if not any(name.startswith(SCALES) for name in tensors):
        damaged(f"the checkpoint lacks the weight scale of {module}")
    dtype, (*experts, n, k) = tensors[leaf]
    if leaf == "qweight":
        n, k = k, n
    packed = dtype in (torch.int32, torch.uint8)
    return *experts, n, k * 8 * dtype.itemsize // scheme.weight.element.bits if packed else k
