"""Tensors that several formats share, and ways to pack codes."""

from collections.abc import Collection, Mapping

import torch
from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32
from torch import Tensor

from ...errors import Mislabelled
from ...kernels.utils import ceil_div
from ...kernels.weights import SYMMETRIC_ZERO, unpack_nibbles
from ..scheme import Matrix, Role, TensorSpec

INPUT_SCALE = TensorSpec("input_scale", Role.INPUT_SCALE)


def _all_zero(zeros: Tensor, matrix: Matrix) -> Tensor:
    return symmetric_zeros(zeros.float(), 0)


def _shape(tensor: Tensor, matrix: Matrix) -> Tensor:
    if (sizes := tensor.flatten()[:3].tolist()) != [matrix.rows, matrix.columns]:
        raise ValueError(f"it says {sizes}, but the model's config gives {list(matrix[:2])}")
    return tensor


SHAPE = TensorSpec("weight_shape", Role.OTHER, decode=_shape, kept=False)
OF_INPUTS = ("input_scale", "input_zero_point", "input_global_scale", "activation_scale", "qscale_act")
# FP4 and rounded FP8 get activations per token, so what was calibrated for others is not used.
BESIDE_FLOAT_CODES = (
    SHAPE,
    TensorSpec("weight_zero_point", Role.OTHER, decode=_all_zero, kept=False),
    *(TensorSpec(name, Role.OTHER, kept=False) for name in OF_INPUTS),
)


def as_bytes(words: Tensor) -> Tensor:
    """Words [A, B] as bytes [A, B * size], the lowest first."""
    return words.contiguous().flatten().view(torch.uint8).view(len(words), -1)


def codes_along_columns(words: Tensor, matrix: Matrix) -> Tensor:
    """Unsigned nibbles in the order of their columns are the canonical form already."""
    return as_bytes(words)[:, : ceil_div(matrix.columns, 2)]


def nibbles_along_rows(words: Tensor, matrix: Matrix) -> Tensor:
    """Words [N / nibbles in a word, X] as nibbles [N, X]."""
    return unpack_nibbles(as_bytes(words.T), matrix.rows).T


def fields_along_rows(words: Tensor, bits: int, rows: int) -> Tensor:
    """Words [N * bits / 32, X] as unsigned bytes [N, X]. A value may straddle two words."""
    signed = unpack_from_int32(words, bits, torch.Size((rows, words.shape[1])), packed_dim=0)
    return signed.view(torch.uint8) + 2 ** (bits - 1)


def symmetric_zeros(zeros: Tensor, middle: int = SYMMETRIC_ZERO) -> Tensor:
    if (zeros != middle).any():
        raise Mislabelled(
            "the config says that the weights are symmetric, but these zero points are not. Correct it"
        )
    return zeros


def off_centre(zeros: Tensor, bits: int) -> bool:
    """Whether most zero points lie near the ends of their range. Those that are read rightly do not."""
    ends = (zeros.float() - (2**bits - 1) / 2).abs() > 0.3 * 2**bits
    return zeros.numel() >= 32 and bool(ends.float().mean() > 0.5)


def check_leaves(tensors: Collection[str], required: Collection[str], optional: Collection[str]) -> None:
    for leaf in required:
        if leaf not in tensors:
            raise ValueError(f"it lacks {leaf}")
    for leaf in tensors:
        if leaf not in required and leaf not in optional:
            raise Mislabelled(f"{leaf} is no part of the declared format. Export this module as floats")


def groups_of(tensors: Mapping[str, Tensor], index: TensorSpec, matrix: Matrix) -> Tensor:
    """Each column's group, by the `group_index` if it is there."""
    if index.name in tensors:
        return index.read(tensors[index.name], matrix)
    if index.required:
        raise ValueError(f"it lacks {index.name}")
    return torch.arange(matrix.columns) // matrix.group_size


def group_index(name: str, act_order: bool) -> TensorSpec:
    """Each column's group. Without activation ordering it may be there, but must say nothing."""
    decode = _any_order if act_order else _plain_order
    return TensorSpec(name, Role.GROUPS, torch.int32, decode, kept=act_order)


def _any_order(groups: Tensor, matrix: Matrix) -> Tensor:
    if groups.min() < 0 or groups.max() >= matrix.groups:
        raise ValueError(f"it names groups outside 0..{matrix.groups - 1}")
    return groups


def _plain_order(groups: Tensor, matrix: Matrix) -> Tensor:
    if (groups != torch.arange(matrix.columns, device=groups.device) // matrix.group_size).any():
        raise Mislabelled("it reorders the columns, but the config has no desc_act or actorder. Declare it")
    return groups
