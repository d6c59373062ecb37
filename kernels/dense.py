"""A dense linear layer on the GPU: one product."""

import torch
from torch import Tensor

from . import plans, replay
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

    def work() -> None:
        chosen = plan or plans.choose(len(q), (weight.format,), q.device)
        added = None if bias is None else bias.to(out_dtype).contiguous()
        product = Product(q.contiguous(), scale, weight, out, out_dtype, chosen.tile_rows, bias=added)
        multiply(product, chosen, 0)

    if len(q):
        replay.run(work, ("linear", weight.format, out_dtype, plan), (q, scale, bias), (*weight.tensors, out))
    return out
