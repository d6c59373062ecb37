"""ModelOpt's W4A8_AWQ: y = (x * pre_quant_scale) @ (codes * weight_scale).T. Its FP8 and NVFP4 go to vLLM."""

from typing import Any

import torch
from torch import Tensor

from ..kernels.weights import pack_nibbles
from . import common
from .common import field, refuse
from .headers import Headers
from .names import EXPERT
from .patterns import Patterns
from .scheme import Foreign, Matrix, Role, Scheme, Stored

_FOREIGN = {"FP8": "modelopt", "NVFP4": "modelopt_fp4"}


def flattened(config: dict[str, Any]) -> dict[str, Any]:
    """`hf_quant_config.json` nests the fields that `config.json` has at the top."""
    return config | field(config, "quantization", {})


class ModelOpt:
    def __init__(self, config: dict[str, Any], headers: Headers) -> None:
        fields = flattened(config)
        self.skipped = Patterns.globs(
            common.names(fields, "exclude_modules") or common.names(fields, "ignore")
        )
        cache = "FP8" if fields.get("kv_cache_scheme") else fields.get("kv_cache_quant_algo")
        self.kv_cache = _foreign("FP8", kv_cache_quant_algo=cache) if cache else None
        # An export is mixed as soon as one layer lacks a pre-quant scale. A layer's experts have one entry.
        layers = field(fields, "quantized_layers", {})
        self.layers = {name: _scheme(field(layers, name, {})) for name in layers}
        weights = field(field(field(fields, "config_groups", {}), "group_0", {}), "weights", {})
        self.default = None if layers else _scheme(weights | fields)
        self.sole = self.default or common.sole(self.layers.values())

    def covers(self, module: str) -> bool:
        return self._find(module) is not None and not self.skipped.match(module)

    def scheme(self, module: str) -> Scheme | Foreign:
        if scheme := self._find(module) or self.sole:
            return scheme
        refuse(f"quantized tensors for {module}, which quantized_layers does not list", "Add it there.")

    def _find(self, module: str) -> Scheme | Foreign | None:
        expert = EXPERT.fullmatch(module)
        return self.layers.get(module) or self.layers.get(expert["layer"] if expert else module, self.default)


def _scheme(fields: dict[str, Any]) -> Scheme | Foreign:
    algorithm = field(fields, "quant_algo", "").upper()
    if algorithm in _FOREIGN:
        return _foreign(algorithm, group_size=field(fields, "group_size", 16))
    if algorithm != "W4A8_AWQ":
        refuse(f"ModelOpt's quant_algo {algorithm!r}")
    if fields.get("has_zero_point"):
        refuse("ModelOpt's has_zero_point")
    stored = (
        Stored("weight", Role.CODES, torch.uint8, _codes, (2, 1)),
        Stored("weight_scale", Role.SCALES),
        Stored("weight_scale_2", Role.OTHER, kept=False),  # for kernels that hold the scales in FP8
        # Absent once it is folded into a neighbour, although the config still declares it.
        Stored("pre_quant_scale", Role.FACTORS, optional=True),
        common.INPUT_SCALE,
    )
    return Scheme(stored, 4, common.group_size(fields), common.FP8)


def _foreign(algorithm: str, **fields: Any) -> Foreign:
    fields = {"quant_algo": algorithm, "kv_cache_quant_algo": None, "exclude_modules": []} | fields
    return Foreign(_FOREIGN[algorithm], {"quantization": fields}, f"{algorithm} x {algorithm}")


def _codes(pairs: Tensor, matrix: Matrix) -> Tensor:
    signed = torch.stack((pairs & 15, pairs >> 4), 1).flatten(0, 1)[: matrix.rows]
    return pack_nibbles(signed ^ 8)
