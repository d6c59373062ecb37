"""GPTQ, from AutoGPTQ, GPTQModel and AutoRound. Version 1 stores each zero point less one."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..kernels.weights import SYMMETRIC_ZERO
from . import common
from .common import field, refuse
from .headers import Headers
from .scheme import Foreign, Matrix, Role, Scheme, Stored

_SKIP, _OVERRIDE = "-:", "+:"


class Gptq:
    kv_cache: Foreign | None = None

    def __init__(self, config: dict[str, Any], headers: Headers) -> None:
        for key in ("is_marlin_format", "rotation", "adapter"):
            if config.get(key):
                refuse(key)
        if field(config, "pack_dtype", "int32") != "int32":
            refuse(f"pack_dtype {config['pack_dtype']!r}")
        rules = field(config, "dynamic", {})
        self.default = gptq_scheme(config)
        self.rules = [
            (common.pattern(rule.removeprefix(_SKIP)), None)
            if rule.startswith(_SKIP)
            else (common.pattern(rule.removeprefix(_OVERRIDE)), gptq_scheme(config | field(rules, rule, {})))
            for rule in rules
        ]
        self.skipped = common.names(config, "modules_to_not_convert")

    def covers(self, module: str) -> bool:
        return self._by_rule(module) is not None and not any(name in module for name in self.skipped)

    def scheme(self, module: str) -> Scheme | Foreign:
        return self._by_rule(module) or self.default

    def _by_rule(self, module: str) -> Scheme | Foreign | None:
        return next((scheme for pattern, scheme in self.rules if pattern.match(module)), self.default)


def gptq_scheme(config: dict[str, Any]) -> Scheme | Foreign:
    bits, symmetric = field(config, "bits", 4), field(config, "sym", True)
    act_order = field(config, "desc_act", False)
    version = field(config, "checkpoint_format", field(config, "format", "gptq"))
    if version not in ("gptq", "gptq_v2"):
        refuse(f"checkpoint_format {version!r}")
    if bits != 4:
        fields = dict(
            bits=bits, group_size=field(config, "group_size", 128), sym=symmetric, desc_act=act_order
        )
        return Foreign("auto_gptq", fields | {"quant_method": "gptq"}, f"INT{bits} x 16 bits")
    zeros: Callable[[Tensor, Matrix], Tensor]
    if symmetric:
        zeros = _symmetric_zeros
    elif version == "gptq_v2":
        zeros = common.nibbles_along_rows
    else:
        by_gptqmodel = "gptqmodel" in str(field(config, "meta", {}).get("quantizer"))
        zeros = _zeros_less_one_by_word if by_gptqmodel else _zeros_less_one
    tensors = (
        Stored("qweight", Role.CODES, torch.int32, common.codes_along_columns, (1, 8), transposed=True),
        Stored("scales", Role.SCALES, transposed=True),
        Stored("qzeros", Role.ZEROS, torch.int32, zeros, (8, 1), transposed=True, kept=not symmetric),
        common.group_index("g_idx", act_order),
    )
    return Scheme(tensors, 4, common.group_size(config))


def _zeros_less_one(words: Tensor, matrix: Matrix) -> Tensor:
    return (common.nibbles_along_rows(words, matrix) + 1) & 15


def _zeros_less_one_by_word(words: Tensor, matrix: Matrix) -> Tensor:
    """GPTQModel subtracts from whole words, so a zero point of 0 borrows from its neighbour."""
    return common.nibbles_along_rows(words + 0x11111111, matrix)


def _symmetric_zeros(words: Tensor, matrix: Matrix) -> Tensor:
    """Either version will do, whatever the label: some files of version 2 say that they are version 1."""
    zeros = common.nibbles_along_rows(words, matrix)
    return common.symmetric_zeros(zeros if zeros[0, 0] == SYMMETRIC_ZERO else zeros + 1)
