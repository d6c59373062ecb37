"""AWQ's `gemm` layout. Its smoothing is already folded into the neighbouring weights."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...errors import Mislabelled, brief, refuse
from ...kernels.weights import SYMMETRIC_ZERO, pack_nibbles, unpack_nibbles
from ..headers import Headers
from ..scheme import Matrix, Role, Scheme, TensorSpec
from . import packing, quark_export
from .fields import field, int4_type, one_of
from .gptq import SHARED_FIELDS, check_words_of_integers, with_inputs
from .rules import Rules

_NIBBLE_OF_ROW = [0, 4, 1, 5, 2, 6, 3, 7]  # a word holds its even rows first
_FIELDS = SHARED_FIELDS | quark_export.FIELDS | {"w_bit", "q_group_size", "version", "zero_point"}


class Awq(Rules):
    def __init__(self, config: dict[str, Any], headers: Headers) -> None:
        super().__init__(config, _FIELDS, awq_scheme)


def awq_scheme(config: dict[str, Any]) -> Scheme:
    check_words_of_integers(config)
    if (bits := field(config, "bits", field(config, "w_bit", 4))) != 4:
        refuse(f"AWQ weights of {brief(bits)} bits")
    if (version := field(config, "version", field(config, "format", "gemm"))).lower() != "gemm":
        refuse(f"AWQ version {brief(version)}", "Export it as version 'gemm'.")
    if config.get("version") is None and config.get("format") is None:
        one_of(config, "checkpoint_format", "gemm")
    if config.get("backend") == "llm-awq":
        refuse("backend 'llm-awq'", "Export it as version 'gemm'.")
    # AutoRound and GPTQModel say `zero_point: false` too, but keep unsigned codes and zero points of 8.
    method, symmetric = quark_export.pack_method(config), not field(config, "zero_point", True)
    layout = _Layout(interleaved=method != "order", signed=symmetric and method is not None)
    zeros = _Zeros(layout, checked=symmetric or method is not None)
    tensors = (
        TensorSpec("qweight", Role.CODES, torch.int32, layout, (8, 1), transposed=True),
        TensorSpec("scales", Role.SCALES, transposed=True),
        TensorSpec("qzeros", Role.ZEROS, torch.int32, zeros, (8, 1), transposed=True, kept=not layout.signed),
    )
    weight = int4_type(config, field(config, "q_group_size", 128))
    return with_inputs(Scheme(tensors, weight), config)


@dataclass(frozen=True)
class _Layout:
    interleaved: bool
    signed: bool  # two's complement

    def nibbles(self, words: Tensor, matrix: Matrix) -> Tensor:
        nibbles = unpack_nibbles(packing.as_bytes(words.T))
        if self.interleaved:
            nibbles = nibbles.unflatten(1, (-1, 8))[..., _NIBBLE_OF_ROW].flatten(1)
        return (nibbles ^ SYMMETRIC_ZERO if self.signed else nibbles)[:, : matrix.rows].T

    def __call__(self, words: Tensor, matrix: Matrix) -> Tensor:
        return pack_nibbles(self.nibbles(words, matrix))


@dataclass(frozen=True)
class _Zeros:
    layout: _Layout
    checked: bool  # whether the config leaves room for codes of the other signedness

    def __call__(self, words: Tensor, matrix: Matrix) -> Tensor:
        zeros = self.layout.nibbles(words, matrix)
        if self.checked and packing.off_centre(zeros, 4):
            raise Mislabelled(
                f"these zero points are not those of {'' if self.layout.signed else 'un'}signed codes. "
                "Codes are signed exactly if the config has Quark's pack_method and zero_point: false. "
                "Correct the config, or export it as uint4"
            )
        return packing.symmetric_zeros(zeros) if self.layout.signed else zeros
