"""The op of a linear layer."""

import functools

import torch
from torch import Tensor

from .. import backends, reference
from ..gemm import dense
from ..quant_types import INT4, MXFP4, NVFP4, Element, QuantType
from ..weights import KernelWeight, WeightFormat
from .checks import check_input, check_scale
from .library import register


def linear(
    q: Tensor, scale: Tensor, weight: KernelWeight, bias: Tensor | None, out_dtype: torch.dtype
) -> Tensor:
    """(q * scale) [..., K] times the weight transposed, plus the bias."""
    form = weight.format
    check_input(q, form)
    # An op takes no objects.
    facts = (
        form.n,
        form.weight.element.floating,
        form.group_size,
        form.exact,
        form.batch_invariant,
        form.backend,
    )
    return _linear_op(q, scale, *weight.tensors, bias, *facts, out_dtype)


@functools.cache
def _format(
    n: int,
    k: int,
    fp4: bool,
    group_size: int,
    dtype: torch.dtype,
    exact: bool,
    batch_invariant: bool,
    backend: str,
) -> WeightFormat:
    return WeightFormat(
        experts=1,
        n=n,
        k=k,
        weight={32: MXFP4, 16: NVFP4}[group_size] if fp4 else QuantType.grouped(INT4, group_size),
        activation=QuantType(Element.of(dtype)),
        gated=False,
        backend=backend,
        exact=exact,
        batch_invariant=batch_invariant,
    )


def _linear(
    q: Tensor,
    scale: Tensor,
    values: Tensor,
    group_scales: Tensor,
    channel_scales: Tensor,
    bias: Tensor | None,
    n: int,
    fp4: bool,
    group_size: int,
    exact: bool,
    batch_invariant: bool,
    backend: str,
    out_dtype: torch.dtype,
) -> Tensor:
    form = _format(n, q.shape[-1], fp4, group_size, q.dtype, exact, batch_invariant, backend)
    weight, flat = KernelWeight(values, group_scales, channel_scales, form), q.reshape(-1, q.shape[-1])
    check_scale(scale, len(flat), "activation")
    run = dense.linear if backends.of(form).launches_kernels else reference.linear
    return run(flat, scale, weight, bias, out_dtype).view(*q.shape[:-1], n)


_linear_op = register("linear", _linear, lambda q, *a: q.new_empty((*q.shape[:-1], a[5]), dtype=a[-1]))
