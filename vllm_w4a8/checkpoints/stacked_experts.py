"""The modules as the files have them, and how 4-bit experts that share a tensor are cut apart for vLLM."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NoReturn

from torch import Tensor

from ..errors import damaged, refuse
from .headers import Header, Headers
from .names import EXPERT, HALVES, SYNONYMS, split_name
from .scheme import Format, Role, Scheme, TensorSpec, is_wide_float

_QUANTIZED = (
    "weight_packed",
    "weight_scale",
    "weight_zero_point",
    "weight_blocks",
    "qweight",
    "qzeros",
    "input_scale",
)
_BIAS = TensorSpec("bias", Role.BIAS)
# Far beyond any model. One small 3-D tensor could otherwise ask for any number of modules.
_MOST_EXPERTS, _MOST_PIECES = 2**13, 2**21


def by_module(headers: Headers) -> dict[str, dict[str, Header]]:
    stored: dict[str, dict[str, Header]] = defaultdict(dict)
    for name, header in headers.items():
        module, leaf = split_name(name)
        stored[module][leaf] = header
    return dict(stored)


class StackedExperts:
    def __init__(self, form: Format | None, stored: Mapping[str, Mapping[str, Header]]) -> None:
        self.format, self.stored = form, stored
        # 4-bit experts that a layer must get otherwise: one projection of one at a time.
        self.modules = frozenset(filter(self._needs_cutting, stored))
        self._check_stacks()

    def _check_stacks(self) -> None:
        """Before any tensor of experts is cut up."""
        pieces = 0
        for module in sorted(self.modules):
            tensors, count = self.stored[module], self._stacked(module)
            for leaf, (_, shape) in tensors.items():
                if 0 in shape or len(shape) > 3 + (leaf == "weight_blocks"):
                    damaged(f"{module}.{leaf} cannot hold experts: {list(shape)}")
            if count > _MOST_EXPERTS or (pieces := pieces + count * len(tensors)) > _MOST_PIECES:
                damaged(f"with the {count} in {module}, there are more experts than any model has")

    def _stacked(self, module: str) -> int:
        """How many experts a module's 3-D tensors hold. One expert's tensors, or bare scales, give 0."""
        expert, tensors = EXPERT.fullmatch(module), self.stored[module]
        if (expert and expert["number"]) or tensors.keys() == {"input_scale"}:
            return 0
        counts = [header.shape[0] for header in tensors.values() if len(header.shape) >= 3]
        return max(counts) if counts else damaged(f"{module} is for all of a layer's experts, but is not 3-D")

    def _needs_cutting(self, module: str) -> bool:
        expert, tensors = EXPERT.fullmatch(module), self.stored[module]
        if self.format is None or not expert or is_float(tensors):
            return False
        if tensors.keys() == {"input_scale"}:  # w4afp8 has gate_proj.weight, but w1.input_scale
            return synonym(module) in self.stored
        stacked = expert["number"] is None or expert["projection"] in HALVES
        return stacked and isinstance(self.format.scheme(module), Scheme)

    def pieces(self, module: str, leaf: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
        """A tensor of one of `modules`, cut up among single projections."""
        if self.stored[module].keys() == {"input_scale"}:
            yield synonym(module), tensor
            return
        expert, scheme = EXPERT.fullmatch(module), self.format and self.format.scheme(module)
        assert expert and isinstance(scheme, Scheme)
        spec = next((s for s in (*scheme.tensors, _BIAS) if s.name == leaf), None)
        if spec is None:
            surplus(module, leaf)
        if spec.role is Role.OTHER:
            return
        projections = HALVES.get(expert["projection"], (expert["projection"],))
        if expert["number"] is not None:
            experts = {expert["number"]: tensor}
        else:
            count = self._stacked(module)
            one_for_all = tensor.numel() == 1 or (tensor.ndim == 1 and not spec.is_scalar)
            if not one_for_all and len(tensor) != count:
                damaged(f"{module}.{leaf} has {len(tensor)} experts, and the tensors beside it {count}")
            experts = {str(n): t for n, t in enumerate([tensor] * count if one_for_all else tensor)}
        for number, whole in experts.items():
            if spec.is_scalar and whole.numel() == len(projections):
                parts = whole.flatten().split(1)
            elif spec.has_rows and whole.ndim and not spec.is_scalar:
                parts = whole.tensor_split(len(projections), -1 if spec.transposed else 0)
            else:
                parts = (whole,) * len(projections)
            for projection, part in zip(projections, parts, strict=True):
                yield f"{expert['layer']}.{number}.{projection}", part


def surplus(module: str, leaf: str) -> NoReturn:
    refuse(f"an unknown tensor: {module}.{leaf} is no part of the declared format")


def is_float(tensors: Mapping[str, Header]) -> bool:
    if "weight" in tensors:
        return is_wide_float(tensors["weight"].dtype) and not any("weight_scale" in leaf for leaf in tensors)
    return not any(leaf.startswith(_QUANTIZED) for leaf in tensors)


def synonym(module: str) -> str:
    parent, _, leaf = module.rpartition(".")
    return f"{parent}.{SYNONYMS.get(leaf, leaf)}"
