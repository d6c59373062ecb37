"""Generated weights of a given format, to time or check kernels with."""

import torch

from .. import ops
from ..utils import ceil_div
from ..weights import Fp4Weight, Int4Weight, KernelWeight, NibbleWeight, WeightFormat


def random_weight(form: WeightFormat, device: torch.device) -> NibbleWeight:
    shape = (form.experts, form.n)
    codes = torch.randint(256, (*shape, ceil_div(form.k, 2)), dtype=torch.uint8, device=device)
    scales = torch.empty(*shape, ceil_div(form.k, form.group_size), device=device).uniform_(1, 2)
    if form.weight.element.floating:
        scales = scales.to(form.weight.scale_dtype).view(torch.uint8)
        return Fp4Weight(codes, scales, torch.full(shape, 0.003, device=device), form.weight, form.k)
    zeros = torch.randint(6, 10, scales.shape, dtype=torch.uint8, device=device)
    return Int4Weight(codes, scales * 0.003, zeros, form.group_size, form.k)


def prepared(weight: NibbleWeight, form: WeightFormat) -> KernelWeight:
    return ops.prepare(
        weight,
        form.activation,
        backend=form.backend,
        gated=form.gated,
        exact=form.exact,
        batch_invariant=form.batch_invariant,
    )
