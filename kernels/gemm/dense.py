"""A dense linear layer on the GPU: one GEMM."""

import torch
from torch import Tensor

from ..runtime import launch_cache
from ..tuning import plans
from ..weights import KernelWeight
from . import dispatch
from .problem import Gemm


def linear(
    q: Tensor,
    scale: Tensor,
    weight: KernelWeight,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    plan: plans.Plan | None = None,
) -> Tensor:
    out = q.new_empty((len(q), weight.format.n), dtype=out_dtype)

    def work() -> None:
        chosen = plan or plans.choose(len(q), (weight.format,), q.device)
        gemm = Gemm(
            x=q.contiguous(),
            row_scales=scale,
            weight=weight,
            out=out,
            model_dtype=out_dtype,
            tile_m=chosen.tile_m,
            bias=None if bias is None else bias.to(out_dtype).contiguous(),
        )
        dispatch.run(gemm, chosen, 0)

    if len(q):
        launch_cache.run(
            work, ("linear", weight.format, out_dtype, plan), (q, scale, bias), (*weight.tensors, out)
        )
    return out
