"""AWQ's `gemm` layout. Its smoothing is already folded into the neighbouring weights."""

from typing import Any

import torch
from torch import Tensor

from ..kernels.weights import pack_nibbles, unpack_nibbles
from . import common
from .common import field, refuse
from .headers import Headers
from .patterns import Patterns
from .scheme import Foreign, Matrix, Role, Scheme, Stored

_NIBBLE_OF_ROW = [0, 4, 1, 5, 2, 6, 3, 7]  # a word holds its even rows first


class Awq:
    kv_cache: Foreign | None = None

    def __init__(self, config: dict[str, Any], headers: Headers) -> None:
        self.default = awq_scheme(config)
        self.skipped = Patterns.containing(common.names(config, "modules_to_not_convert"))

    def covers(self, module: str) -> bool:
        return not self.skipped.match(module)

    def scheme(self, module: str) -> Scheme:
        return self.default


def awq_scheme(config: dict[str, Any]) -> Scheme:
    if (bits := field(config, "bits", field(config, "w_bit", 4))) != 4:
        refuse(f"AWQ weights of {bits} bits")
    if (version := field(config, "version", field(config, "format", "gemm"))).lower() != "gemm":
        refuse(f"AWQ version {version!r}", "Export it as version 'gemm'.")
    tensors = (
        Stored("qweight", Role.CODES, torch.int32, _codes, (8, 1), transposed=True),
        Stored("scales", Role.SCALES, transposed=True),
        Stored("qzeros", Role.ZEROS, torch.int32, _nibbles, (8, 1), transposed=True),
    )
    return Scheme(tensors, 4, common.group_size(config, field(config, "q_group_size", 128)))


def _nibbles(words: Tensor, matrix: Matrix) -> Tensor:
    nibbles = unpack_nibbles(common.as_bytes(words.T)).unflatten(1, (-1, 8))
    return nibbles[..., _NIBBLE_OF_ROW].flatten(1)[:, : matrix.rows].T


def _codes(words: Tensor, matrix: Matrix) -> Tensor:
    return pack_nibbles(_nibbles(words, matrix))
