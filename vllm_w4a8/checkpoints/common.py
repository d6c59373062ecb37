"""What several formats share: fields of a config, and ways to pack nibbles."""

import reprlib
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor

from ..kernels.weights import SYMMETRIC_ZERO, ceil_div, unpack_nibbles
from ..options import NAME
from .scheme import Foreign, Matrix, Role, Scheme, Stored

FP8 = torch.float8_e4m3fn
INPUT_SCALE = Stored("input_scale", Role.INPUT_SCALE)
REMEDY = "Download or export the checkpoint again."
_LARGEST_GROUP = 2**20

_BRIEF = reprlib.Repr()
_BRIEF.maxstring, _BRIEF.maxlevel = 200, 2
brief = _BRIEF.repr  # of a value from a config, which may be of any size


def refuse(what: str, way_out: str = "Without --quantization, vLLM uses its own method.") -> NoReturn:
    raise ValueError(f"{NAME} cannot serve a checkpoint with {what[:600]}. {way_out}")


def damaged(what: str) -> NoReturn:
    raise ValueError(f"{NAME}: {what}. {REMEDY}") from None


def field(config: Mapping[str, Any], key: str, default: Any) -> Any:
    """A field of the default's type. One that is null or absent gives the default."""
    value = config.get(key)
    if value is not None and type(value) is not type(default):
        refuse(f"{key}={brief(value)}", f"It must be a {type(default).__name__}; correct the config.")
    return default if value is None else value


def names(config: Mapping[str, Any], key: str) -> list[str]:
    found = field(config, key, [])
    if not all(isinstance(name, str) for name in found):
        refuse(f"{key}={brief(found)}", "It must be a list of names; correct the config.")
    return found


def group_size(config: Mapping[str, Any], default: int = 128) -> int | None:
    """None for one scale a channel, which the formats write as -1."""
    size = field(config, "group_size", default)
    if size != -1 and (not 0 < size <= _LARGEST_GROUP or size % 32):
        refuse(f"group_size {brief(size)}, which is not a multiple of 32 up to {_LARGEST_GROUP}")
    return None if size == -1 else size


def sole(schemes: Iterable[Scheme | Foreign]) -> Scheme | Foreign | None:
    """The scheme, if all are the same."""
    first, *others = schemes
    return first if all(other == first for other in others) else None


def as_bytes(words: Tensor) -> Tensor:
    """Words [A, B] as bytes [A, B * size], the lowest first."""
    return words.contiguous().flatten().view(torch.uint8).view(len(words), -1)


def codes_along_columns(words: Tensor, matrix: Matrix) -> Tensor:
    """Unsigned nibbles in the order of their columns are the canonical form already."""
    return as_bytes(words)[:, : ceil_div(matrix.columns, 2)]


def nibbles_along_rows(words: Tensor, matrix: Matrix) -> Tensor:
    """Words [N / nibbles in a word, X] as nibbles [N, X]."""
    return unpack_nibbles(as_bytes(words.T), matrix.rows).T


def symmetric_zeros(zeros: Tensor) -> Tensor:
    if (zeros != SYMMETRIC_ZERO).any():
        raise ValueError("the config says that the weights are symmetric, but these zero points are not")
    return zeros


def group_index(name: str, act_order: bool) -> Stored:
    """Each column's group. Without activation ordering it may be there, but must say nothing."""
    decode = _any_order if act_order else _plain_order
    return Stored(name, Role.GROUPS, torch.int32, decode, kept=act_order)


def _any_order(groups: Tensor, matrix: Matrix) -> Tensor:
    if groups.min() < 0 or groups.max() >= matrix.groups:
        raise ValueError(f"it names groups outside 0..{matrix.groups - 1}")
    return groups


def _plain_order(groups: Tensor, matrix: Matrix) -> Tensor:
    if (groups != torch.arange(matrix.columns, device=groups.device) // matrix.group_size).any():
        raise ValueError("it reorders the columns, but the config declares no desc_act or actorder")
    return groups
