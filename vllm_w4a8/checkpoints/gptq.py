"""GPTQ, from AutoGPTQ, GPTQModel and AutoRound. Version 1 stores each zero point less one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..kernels.weights import SYMMETRIC_ZERO
from . import common
from .common import brief, field, refuse
from .headers import Headers
from .patterns import Patterns
from .scheme import Foreign, Matrix, Role, Scheme, Stored

_SKIP, _OVERRIDE = "-:", "+:"
_TRUSTED = "trust_checkpoint_format"


class Gptq:
    kv_cache: Foreign | None = None

    def __init__(self, config: dict[str, Any], headers: Headers) -> None:
        for key in ("is_marlin_format", "adapter"):
            if config.get(key):
                refuse(key)
        if field(config, "pack_dtype", "int32") != "int32":
            refuse(f"pack_dtype {config['pack_dtype']!r}")
        rules = field(config, "dynamic", {})
        self.default = gptq_scheme(config)
        self.rules = Patterns(rule[2:] if rule.startswith((_SKIP, _OVERRIDE)) else rule for rule in rules)
        self.schemes = [
            None if rule.startswith(_SKIP) else gptq_scheme(config | field(rules, rule, {})) for rule in rules
        ]
        self.skipped = Patterns.containing(common.names(config, "modules_to_not_convert"))

    def covers(self, module: str) -> bool:
        return self._by_rule(module) is not None and not self.skipped.match(module)

    def scheme(self, module: str) -> Scheme | Foreign:
        return self._by_rule(module) or self.default

    def _by_rule(self, module: str) -> Scheme | Foreign | None:
        place = self.rules(module)
        return self.default if place is None else self.schemes[place]


def gptq_scheme(config: dict[str, Any]) -> Scheme | Foreign:
    bits, symmetric = field(config, "bits", 4), field(config, "sym", True)
    act_order = field(config, "desc_act", False)
    version = field(config, "checkpoint_format", field(config, "format", "gptq"))
    if version not in ("gptq", "gptq_v2"):
        refuse(f"checkpoint_format {version!r}")
    if bits != 4:
        size = field(config, "group_size", 128)
        fields = dict(quant_method="gptq", bits=bits, group_size=size, sym=symmetric, desc_act=act_order)
        in_vllm = bits == 8 and symmetric and (size == -1 or not act_order)
        fault = None if in_vllm else f"GPTQ weights of {bits} bits (sym={symmetric}, desc_act={act_order})"
        return Foreign("auto_gptq", fields | {"lm_head": True}, f"INT{bits} x 16 bits", fault)
    zeros: Callable[[Tensor, Matrix], Tensor] = _symmetric_zeros
    if not symmetric:
        by_gptqmodel = "gptqmodel" in brief(field(config, "meta", {}).get("quantizer"))
        zeros = _Zeros(version == "gptq", by_gptqmodel, field(config, _TRUSTED, False))
    tensors = (
        Stored("qweight", Role.CODES, torch.int32, common.codes_along_columns, (1, 8), transposed=True),
        Stored("scales", Role.SCALES, transposed=True),
        Stored("qzeros", Role.ZEROS, torch.int32, zeros, (8, 1), transposed=True, kept=not symmetric),
        common.group_index("g_idx", act_order),
    )
    return Scheme(tensors, 4, common.group_size(config))


@dataclass(frozen=True)
class _Zeros:
    less_one: bool
    by_word: bool  # GPTQModel subtracts from whole words, so a zero point of 0 borrows from its neighbour
    trusted: bool

    def __call__(self, words: Tensor, matrix: Matrix) -> Tensor:
        if self.less_one and self.by_word:
            zeros = common.nibbles_along_rows(words + 0x11111111, matrix)
        else:
            zeros = (common.nibbles_along_rows(words, matrix) + int(self.less_one)) & 15
        if not self.trusted and is_shifted(zeros, 1 if self.less_one else -1):
            labelled, likely = (1, 2) if self.less_one else (2, 1)
            raise ValueError(
                f"the config says GPTQ version {labelled}, but these are version {likely}'s zero points. "
                f'Correct its checkpoint_format or packing_format; if that is right, add "{_TRUSTED}": true'
            )
        return zeros


def is_shifted(zeros: Tensor, shift: int) -> bool:
    """Whether zero points [N, G] are beyond doubt `shift` away from the truth.

    Weights are as often negative as positive, so true zero points average 7.5. Rows may share a component,
    so the mean's error is judged from the spread between columns of groups as well as between rows.
    """
    if min(zeros.shape) < 4 or zeros.numel() < 512:
        return False
    offsets = zeros.float() - 7.5
    offsets = offsets.where(offsets.abs() < 7, 0) * shift  # tools give 0 or 15 to rows that are dead
    error = max(float(means.std()) / len(means) ** 0.5 for means in (offsets.mean(0), offsets.mean(1)))
    return abs(float(offsets.mean()) - 1) + 3 * error < 0.3


def _symmetric_zeros(words: Tensor, matrix: Matrix) -> Tensor:
    """Either version will do, whatever the label: some files of version 2 say that they are version 1."""
    zeros = common.nibbles_along_rows(words, matrix)
    return common.symmetric_zeros(zeros if zeros[0, 0] == SYMMETRIC_ZERO else zeros + 1)
