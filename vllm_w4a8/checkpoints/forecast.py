"""What start-up will make of a checkpoint, from its configs and tensor headers alone and without vLLM."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from ..columns import even_group_size
from ..kernels.weights import BLOCK_COLUMNS, WeightFormat, ceil_div
from ..options import NAME, Options
from . import common, format_name
from .checkpoint import Checkpoint, check_experts_can_load
from .common import damaged
from .completeness import check_experts, check_layers, check_scaled, check_width, count_in, layer_of
from .config_files import config_file, declared_config, text_config
from .headers import Header, read_headers
from .names import DOWN, EXPERT, FUSIONS, kind_of_name, split_name
from .scheme import Foreign, Kind, Role, Scheme, Site
from .unquantized import UnquantizedReader

_HALF = 2  # bytes in a 16-bit float
_FUSED = {part: fused for fused, parts in FUSIONS.items() for part in parts}
_CUT_BY_COLUMNS = (*DOWN, "o_proj", "out_proj")
_ON_EVERY_RANK = ("q_a_proj", "kv_a_proj_with_mqa")


@dataclass
class Forecast:
    model: str
    tensor_parallel_size: int
    serves: bool = False
    problem: str | None = None
    format: str | None = None
    bytes_per_rank: int = 0  # of weights, on a GPU
    bytes_unquantized: int = 0  # of all ranks together, at 16 bits
    summary: dict[str, dict[str, int]] = field(default_factory=dict)  # kind -> what it runs -> how many do
    layers: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        if not self.serves:
            return f"{self.model} will not serve.\n  {self.problem}"
        lines = [
            f"{self.model} ({self.format}) will serve at tensor-parallel size {self.tensor_parallel_size}."
        ]
        for kind, schemes in self.summary.items():
            lines.append(
                f"{kind}: " + "; ".join(f"{runs}, {count} layers" for runs, count in schemes.items())
            )
        held, whole = self.bytes_per_rank / 2**30, self.bytes_unquantized / 2**30
        lines.append(f"weights: {held:.2f} GiB on each rank; the whole model is {whole:.2f} GiB at 16 bits")
        return "\n  ".join(lines)


def forecast(model: str, ranks: int = 1, revision: str | None = None) -> Forecast:
    """A fault of the checkpoint's is the result's `problem`. Failing to reach the checkpoint raises."""
    result = Forecast(model, ranks)
    try:
        config = config_file(model, "config.json", revision)
        if config is None:
            raise FileNotFoundError(f"{model} has no config.json")
        text, declared = text_config(config), declared_config(model, revision)
        result.format = format_name(declared) if declared else "unquantized"
        if not (headers := read_headers(model, revision)):
            raise FileNotFoundError(f"{model} has no safetensors files, and only those can be inspected")
        checkpoint = Checkpoint(declared, headers, common.field(text, "model_type", "")) if declared else None
        _Survey(text, headers, checkpoint, result).run()
    except ValueError as error:
        return Forecast(model, ranks, problem=str(error), format=result.format)
    result.serves = True
    return result


def _check_floats(module: str, tensors: Mapping[str, Header], shape: tuple[int, ...]) -> None:
    if not tensors.keys() <= {"weight", "bias"}:
        raise ValueError(
            f"{NAME}: {module} has {', '.join(tensors)}, but config.json has no quantization_config"
        )
    if len(shape) < 2 or 0 in shape:
        damaged(f"{module} has no matrix, only {list(shape)}")


class _Survey:
    def __init__(
        self,
        config: Mapping[str, Any],
        headers: Mapping[str, Header],
        checkpoint: Checkpoint | None,
        result: Forecast,
    ) -> None:
        self.config, self.checkpoint, self.result = config, checkpoint, result
        self.ranks = result.tensor_parallel_size
        self.modules: dict[str, dict[str, Header]] = defaultdict(dict)
        for name, header in () if checkpoint else headers.items():
            module, leaf = split_name(name)
            self.modules[module][leaf] = header
        self.modules |= checkpoint.modules if checkpoint else {}

    def run(self) -> None:
        self._check_divides(count_in(self.config, "num_attention_heads") or self.ranks, "attention heads")
        check_layers(self.config, self.modules)
        layers = defaultdict(list)
        for module in filter(self._is_served, self.modules):
            parent, _, leaf = module.rpartition(".")
            expert = EXPERT.fullmatch(module)
            fused = f"{parent}.{_FUSED[leaf]}" if leaf in _FUSED else module
            layers[expert["layer"] if expert else fused].append(module)
        is_moe = any(map(EXPERT.fullmatch, self.modules))
        counts: dict[Kind, Counter[str]] = {kind: Counter() for kind in Kind}
        for name, parts in layers.items():
            site = Site(name, kind_of_name(parts[0]), tuple(parts), is_moe)
            if site.kind is Kind.EXPERTS:
                check_experts(self.config, parts)
            scheme = (self.checkpoint or UnquantizedReader()).scheme(site, Options())
            if site.kind is Kind.EXPERTS and isinstance(scheme, Scheme):
                check_experts_can_load(common.field(self.config, "model_type", ""))
            for part in parts:
                self._weigh(part, site.kind, scheme)
            if scheme or site.kind is not Kind.OTHER:
                runs = self.result.layers[name] = scheme.describe() if scheme else "unquantized"
                counts[site.kind][runs] += 1
        self.result.summary = {kind.value: dict(schemes) for kind, schemes in counts.items() if schemes}

    def _is_served(self, module: str) -> bool:
        """Only speculative decoding loads the layers for multi-token prediction."""
        layer, count = layer_of(module), count_in(self.config, "num_hidden_layers")
        return not module.startswith("mtp.") and not (layer and count and layer >= count)

    def _check_divides(self, count: int, what: str) -> None:
        if count % self.ranks:
            raise ValueError(
                f"{NAME}: vLLM cannot share {count} {what} among {self.ranks} ranks. Use another size."
            )

    def _weigh(self, module: str, kind: Kind, scheme: Scheme | Foreign | None) -> None:
        tensors = self.modules[module]
        stored = self.checkpoint.scheme_of(module) if self.checkpoint else None
        if self.checkpoint and isinstance(stored, Scheme):
            shape: tuple[int, ...] = self.checkpoint.matrix_of(module, stored)[:2]
            scheme = stored if scheme else None
        else:
            shape = max((header.shape for header in tensors.values()), key=math.prod)
            if isinstance(scheme, Scheme):  # to be rounded as it loads
                _check_floats(module, tensors, shape)
            elif isinstance(stored, Foreign):
                check_scaled(module, tensors)
        if len(shape) == 2 and not isinstance(stored, Foreign):
            check_width(self.config, module, shape[0])
        self.result.bytes_unquantized += math.prod(shape) * _HALF
        shares = self._shares(module, kind) if len(shape) > 1 else 1
        if isinstance(scheme, Scheme):
            held = math.prod(shape[:-2]) * self._packed_bytes(module, scheme, shape, shares)
        elif isinstance(scheme, Foreign):
            held = (
                sum(math.prod(header.shape) * header.dtype.itemsize for header in tensors.values()) // shares
            )
        else:
            held = math.prod(shape) * _HALF // shares
        self.result.bytes_per_rank += held

    def _shares(self, module: str, kind: Kind) -> int:
        if kind is Kind.ROUTER or module.endswith(_ON_EVERY_RANK):
            return 1
        if module.endswith(("k_proj", "v_proj")):
            return min(self.ranks, count_in(self.config, "num_key_value_heads") or self.ranks)
        return self.ranks

    def _packed_bytes(self, module: str, scheme: Scheme, shape: tuple[int, ...], shares: int) -> int:
        (rows, total), by_columns = shape[-2:], module.endswith(_CUT_BY_COLUMNS)
        if shares > 1:
            self._check_divides(total if by_columns else rows, f"channels of {module}")
        rows, columns = (rows, total // shares) if by_columns else (rows // shares, total)
        if scheme.weight_bits == 8:
            return rows * (columns + 4)
        stored = scheme.group_size or total
        size = stored if scheme.quantize else even_group_size(0, columns, total, stored)
        if columns < total and (size is None or columns % 32 or scheme.kept(Role.GROUPS)):  # see `columns.py`
            size = 32
            columns += 16 * ceil_div(total, stored) if scheme.kept(Role.GROUPS) else 0
        size = BLOCK_COLUMNS if size is None or size >= columns else math.gcd(size, BLOCK_COLUMNS)
        form = WeightFormat(1, rows, columns, size, torch.int8, False, "triton", False, 0.0)
        return form.packed_bytes * rows // form.padded_rows  # fused parts share their padding
