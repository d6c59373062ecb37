"""compressed-tensors checkpoints with INT4 weights: W4A8 and W4A16, packed or one value to a byte."""

import re
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import torch
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from torch import Tensor

from ..kernels.weights import SYMMETRIC_ZERO, ceil_div, pack_nibbles, unpack_nibbles
from ..options import ACTIVATION_DTYPES, NAME, Options
from .scheme import Renamer, Role, Scheme, Site, Stored, expect

_PACKED = "pack-quantized"
_UNPACKED = ("int-quantized", "naive-quantized")
_REGEX = "re:"


@dataclass(frozen=True)
class _Group:
    """All that matters here about one entry of `config_groups`."""

    packed: bool
    symmetric: bool
    group_size: int | None
    activations: str | None
    static_input: bool


class CompressedTensorsReader:
    def __init__(self, config: dict[str, Any]) -> None:
        for field in ("kv_cache_scheme", "sparsity_config", "transform_config"):
            if config.get(field):
                _refuse(field)
        if not config.get("config_groups"):
            _refuse("no config_groups")
        self.ignore: list[str] = list(config.get("ignore") or ())
        self.targets: dict[str, _Group] = {}
        for name, entry in config["config_groups"].items():
            group = _parse_group(name, entry, config.get("format"))
            self.targets |= dict.fromkeys(entry["targets"], group)
        for target in (*self.ignore, *self.targets):
            if target.startswith(_REGEX):
                try:
                    re.compile(target.removeprefix(_REGEX))
                except re.error as error:
                    _refuse(f"the invalid pattern {target!r} ({error})")

    def rename(self, name: Renamer, pattern: Renamer) -> None:
        def renamed(target: str) -> str:
            if target.startswith(_REGEX):
                return _REGEX + pattern(target.removeprefix(_REGEX))
            return name(target) if "." in target else target

        self.ignore = [renamed(target) for target in self.ignore]
        self.targets = {renamed(target): group for target, group in self.targets.items()}

    def scheme(self, site: Site, options: Options) -> Scheme | None:
        for key in ("group_size", "attention_bits"):
            if getattr(options, key) is not None:
                raise ValueError(f"{NAME}: option {key!r} is for unquantized checkpoints; this one fixes it")
        group = self._group_of(site)
        if group is None:
            return None
        activations = options.activations or group.activations or "int8"
        # Scales calibrated for one type say little about another, so an override makes them dynamic.
        static = group.static_input and activations == group.activations
        return Scheme(_stored(group), 4, group.group_size, ACTIVATION_DTYPES[activations], static)

    def _group_of(self, site: Site) -> _Group | None:
        ignored, targeted = _Matcher(self.ignore), _Matcher(list(self.targets))
        examples: dict[_Group | None, str] = {}
        for part in site.parts:
            target = None if ignored(part, site.name) else targeted(part, site.name)
            examples.setdefault(self.targets[target] if target else None, part)
        if len(examples) > 1:
            _refuse(f"different schemes for {' and '.join(examples.values())}, which vLLM runs as one layer")
        return next(iter(examples))


class _Matcher:
    """Finds a module's target as compressed-tensors does: by name, then by pattern, then by class."""

    def __init__(self, targets: list[str]) -> None:
        self.names = set(targets)
        self.patterns = {
            t: re.compile(t.removeprefix(_REGEX)) for t in sorted(targets) if t.startswith(_REGEX)
        }

    def __call__(self, part: str, fused: str) -> str | None:
        for name in (part, fused):
            if name in self.names:
                return name
            for target, pattern in self.patterns.items():
                if pattern.match(name):
                    return target
        return "Linear" if "Linear" in self.names else None


def _refuse(what: str) -> NoReturn:
    raise ValueError(
        f"{NAME} cannot serve a compressed-tensors checkpoint with {what}. "
        "Without --quantization, vLLM uses its own method."
    )


def _parse_group(name: str, entry: Any, default_format: str | None) -> _Group:
    weights = entry.get("weights") if isinstance(entry, dict) else None
    if not isinstance(weights, dict):
        _refuse(f"no weights in config group {name!r}")
    # Checked first, because the library refuses these with less to say.
    if weights.get("actorder") in (True, "group", "dynamic"):
        _refuse(f"activation ordering (actorder={weights['actorder']!r}) in config group {name!r}")
    try:
        scheme = QuantizationScheme.model_validate(entry)
    except (ValueError, NotImplementedError) as error:
        _refuse(f"an invalid config group {name!r}: {error}")
    form, inputs = scheme.format or default_format, scheme.input_activations
    if fault := _weight_fault(scheme.weights) or _input_fault(inputs):
        _refuse(f"{fault} in config group {name!r}")
    if scheme.output_activations is not None:
        _refuse(f"output_activations in config group {name!r}")
    if form != _PACKED and form not in _UNPACKED:
        _refuse(f"format {form!r} in config group {name!r}")
    return _Group(
        packed=form == _PACKED,
        symmetric=scheme.weights.symmetric,
        group_size=scheme.weights.group_size if scheme.weights.strategy == "group" else None,
        activations=None if inputs is None else "int8" if inputs.type == "int" else "fp8",
        static_input=inputs is not None and not inputs.dynamic,
    )


def _weight_fault(weights: QuantizationArgs) -> str | None:
    if (weights.type, weights.num_bits) != ("int", 4):
        return f"{weights.num_bits}-bit {weights.type} weights"
    if weights.dynamic or weights.strategy not in ("group", "channel"):
        return f"weight strategy {_strategy(weights)}"
    if weights.strategy == "group" and weights.group_size % 32:
        return f"group_size {weights.group_size}, not a multiple of 32,"
    return None


def _input_fault(inputs: QuantizationArgs | None) -> str | None:
    if inputs is None:
        return None
    if inputs.num_bits != 8:
        return f"{inputs.num_bits}-bit input activations"
    if not inputs.symmetric:
        return "asymmetric input activations"
    if (inputs.strategy, inputs.dynamic) not in (("token", True), ("tensor", False)):
        return f"input strategy {_strategy(inputs)}"
    return None


def _strategy(args: QuantizationArgs) -> str:
    return f"'{getattr(args.strategy, 'value', args.strategy)}' (dynamic={args.dynamic})"


def _stored(group: _Group) -> tuple[Stored, ...]:
    tensors = [Stored("weight_scale", Role.SCALES, partial(_scales, group))]
    if group.packed:
        tensors += [
            Stored("weight_packed", Role.CODES, _packed_codes),
            Stored("weight_shape", Role.CHECK, _shape),
        ]
    else:
        tensors.append(Stored("weight", Role.CODES, _unpacked_codes))
    if not group.symmetric:
        tensors.append(Stored("weight_zero_point", Role.ZEROS, partial(_zeros, group)))
    if group.static_input:
        tensors.append(Stored("input_scale", Role.INPUT_SCALE, _input_scale))
    return tuple(tensors)


def _groups(group: _Group, columns: int) -> int:
    return ceil_div(columns, group.group_size or columns)


def _scales(group: _Group, tensor: Tensor, rows: int, columns: int) -> Tensor:
    return expect(tensor, (rows, _groups(group, columns)))


def _packed_codes(tensor: Tensor, rows: int, columns: int) -> Tensor:
    words = expect(tensor, (rows, ceil_div(columns, 8)), torch.int32)
    return words.contiguous().view(torch.uint8)[:, : ceil_div(columns, 2)]


def _unpacked_codes(tensor: Tensor, rows: int, columns: int) -> Tensor:
    return pack_nibbles(_unsigned(expect(tensor, (rows, columns), torch.int8)))


def _zeros(group: _Group, tensor: Tensor, rows: int, columns: int) -> Tensor:
    groups = _groups(group, columns)
    if not group.packed:
        return _unsigned(expect(tensor, (rows, groups), torch.int8))
    words = expect(tensor, (ceil_div(rows, 8), groups), torch.int32)  # packed along the rows
    return unpack_nibbles(words.T.flatten().view(torch.uint8).view(groups, -1), rows).T


def _unsigned(values: Tensor) -> Tensor:
    if values.min() < -8 or values.max() > 7:
        raise ValueError("it holds values outside -8..7")
    return (values + SYMMETRIC_ZERO).view(torch.uint8)


def _shape(tensor: Tensor, rows: int, columns: int) -> Tensor:
    if tensor.tolist() != [rows, columns]:
        raise ValueError(f"it says {tensor.tolist()}, but the model's config gives {[rows, columns]}")
    return tensor


def _input_scale(tensor: Tensor, rows: int, columns: int) -> Tensor:
    return expect(tensor.flatten(), (1,))
