"""The floats that a quantized module stands for, where vLLM or our kernels cannot take it as it is."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from ..errors import cannot_load
from ..kernels.weights import SYMMETRIC_ZERO, fp4_steps, unpack_nibbles
from .checkpoint import Checkpoint
from .formats.scaled import SCALES
from .fp8_source import is_plain_fp8
from .fp8_stacks import has_k_first, projections
from .names import EXPERT, HALVES
from .scheme import Delegated, Role, Scheme, Unpacked, check_finite

_ROWS_AT_ONCE = 4096


def can_dequantize(scheme: Scheme | Delegated) -> bool:
    return isinstance(scheme, Scheme) or scheme.unpack is not None


def dequantize(
    checkpoint: Checkpoint, module: str, tensors: Mapping[str, Tensor], dtype: torch.dtype
) -> Tensor:
    """The weight from all of a module's tensors, but for those that any weight may have beside it.

    It is [N, K]. Experts that share their tensors give [E, N, K] or [E, K, N], as they are stored.
    """
    scheme, (*experts, n, k) = checkpoint.scheme_of(module), checkpoint.shape_of(module)
    if isinstance(scheme, Scheme):
        return _four_bits(scheme, module, tensors, (n, k), dtype)
    k_first, weights = _has_k_first(checkpoint, module), []
    try:
        for parts in _unpacked(checkpoint, module, tensors):
            floats = [_multiplied(part, dtype) for part in parts]
            matrix = torch.cat(floats) if len(floats) > 1 else floats[0]
            weights.append(matrix.T if k_first else matrix)
        check_finite(weight := torch.stack(weights) if experts else weights[0])
    except ValueError as error:
        cannot_load(module, error)
    return weight


def check_dequantizes(checkpoint: Checkpoint, module: str) -> None:
    """All that the headers of an 8-bit module show."""
    tensors = {
        leaf: torch.empty(shape, dtype=dtype, device="meta")
        for leaf, (dtype, shape) in checkpoint.modules[module].items()
        if leaf in ("weight", "weight_packed", *SCALES)
    }
    try:
        next(_unpacked(checkpoint, module, tensors))
    except ValueError as error:
        cannot_load(module, error)


def _has_k_first(checkpoint: Checkpoint, module: str) -> bool:
    return is_plain_fp8(checkpoint.scheme_of(module)) and has_k_first(checkpoint.stored, module)


def _unpacked(checkpoint: Checkpoint, module: str, tensors: Mapping[str, Tensor]) -> Iterator[list[Unpacked]]:
    """Each matrix [N, K] of a module in one of vLLM's schemes, as runs of rows that have their own scales."""
    scheme, (*experts, n, k) = checkpoint.scheme_of(module), checkpoint.shape_of(module)
    assert isinstance(scheme, Delegated) and scheme.unpack
    k_first, expert = _has_k_first(checkpoint, module), EXPERT.fullmatch(module)
    shared = is_plain_fp8(scheme) and expert and (not expert["number"] or expert["projection"] in HALVES)
    for own in (_of_expert(tensors, e, experts[0]) for e in range(experts[0])) if experts else [tensors]:
        if shared and "weight" in own and own["weight"].ndim == 2:
            parts = projections(module, own, scheme.weight.group, k_first)
            yield [scheme.unpack(part, (len(part["weight"]), n if k_first else k)) for part in parts]
        else:
            yield [scheme.unpack(own, (n, k))]


def _of_expert(tensors: Mapping[str, Tensor], expert: int, count: int) -> dict[str, Tensor]:
    """A vector that is not of scales is the same for all, as a shape or an order of columns is."""
    own = {
        leaf
        for leaf, t in tensors.items()
        if t.shape[:1] == (count,) and (t.ndim > 1 or t.is_floating_point())
    }
    return {leaf: tensor[expert] if leaf in own else tensor for leaf, tensor in tensors.items()}


def _four_bits(
    scheme: Scheme, module: str, tensors: Mapping[str, Tensor], shape: tuple[int, int], dtype: torch.dtype
) -> Tensor:
    matrix, found = scheme.matrix(*shape), {}
    for spec in scheme.tensors:
        try:
            decoded = spec.read(tensors[spec.name], matrix) if spec.name in tensors else None
        except ValueError as error:
            cannot_load(f"{module}.{spec.name}", error)
        if spec.kept and decoded is not None:
            found[spec.role] = decoded
    codes, scales = unpack_nibbles(found[Role.CODES], matrix.columns), found[Role.SCALES]
    groups = found.get(Role.GROUPS, torch.arange(matrix.columns) // matrix.group_size)
    if scheme.weight.element.floating:
        overall = found[Role.GLOBAL_SCALE][:, None] if Role.GLOBAL_SCALE in found else 1
        scales = scales.view(scheme.weight.scale_dtype).float() * overall / 2
        return _multiplied(Unpacked(fp4_steps(codes).char(), scales, None, groups), dtype)
    zeros = found.get(Role.ZEROS, codes.new_tensor(SYMMETRIC_ZERO).expand(scales.shape))
    return _multiplied(Unpacked(codes, scales, zeros, groups), dtype, found.get(Role.FACTORS, 1))


def _multiplied(unpacked: Unpacked, dtype: torch.dtype, factors: Tensor | int = 1) -> Tensor:
    values, scales, zeros, groups, block_rows = unpacked
    weight, groups = values.new_empty(values.shape, dtype=dtype), groups.to(values.device)
    for rows in torch.arange(len(values), device=values.device).split(_ROWS_AT_ONCE):
        blocks, place = rows // block_rows, slice(int(rows[0]), int(rows[-1]) + 1)
        steps = values[place].float() - (0 if zeros is None else zeros[blocks][:, groups])
        weight[place] = steps * scales[blocks][:, groups] * factors
    return weight
