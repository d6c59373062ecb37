"""A dense linear layer on the GPU: one product."""

import torch
from torch import Tensor

from . import plans
from .multiply import multiply
from .product import Product
from .weights import KernelWeight


def linear(
    q: Tensor,
    scale: Tensor,
    weight: KernelWeight,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    plan: plans.Plan | None = None,
) -> Tensor:
    out = q.new_empty((len(q), weight.format.rows), dtype=out_dtype)
    if len(q):
        plan = plan or plans.choose(len(q), (weight.format,), q.device)
        bias = None if bias is None else bias.to(out_dtype).contiguous()
        multiply(Product(q.contiguous(), scale, weight, out, out_dtype, plan.tile_rows, bias=bias), plan, 0)
    return out
