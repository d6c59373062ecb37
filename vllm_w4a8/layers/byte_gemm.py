"""The GEMMs for 8-bit weights: vLLM's own, and the reference. Also how they take 16-bit inputs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..compat.internals import cutlass_scaled_mm
from ..kernels import ops, reference
from ..kernels.ops.library import register

# A wide input is the sum of this many 8-bit terms. Three leave an ordinary channel as precise as bfloat16
# does, beside one that is 100,000 times its size.
TERMS = 3


def as_terms(x: Tensor, dtype: torch.dtype, reference: bool) -> tuple[Tensor, Tensor]:
    """Each quantizes what those before it missed. As rows of one GEMM, they read the weight once."""
    values, scales = [], []
    for _ in range(TERMS):
        q, scale = ops.quantize(x, dtype, reference=reference)
        values.append(q)
        scales.append(scale)
        x = (x.float() - q.float() * scale).to(x.dtype)
    return torch.stack(values), torch.stack(scales)


def _cutlass_scaled_mm(
    q: Tensor, scale: Tensor, values: Tensor, channel_scales: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    return cutlass_scaled_mm(q, values.t(), scale.view(-1, 1), channel_scales, dtype, bias)


def _triton_scaled_mm(
    q: Tensor, scale: Tensor, values: Tensor, channel_scales: Tensor, bias: Tensor | None, dtype: Any
) -> Tensor:
    from vllm.model_executor.layers.quantization.compressed_tensors.triton_scaled_mm import triton_scaled_mm

    y = triton_scaled_mm(q.view(-1, q.shape[-1]), values.t(), scale.view(-1, 1), channel_scales, dtype, bias)
    return y.view(*q.shape[:-1], values.shape[0])


# Opaque, so that a compiled model keeps the reference's arithmetic.
register(
    "reference_scaled_mm",
    reference.scaled_mm,
    lambda q, scale, values, channel_scales, bias, dtype: q.new_empty(
        (*q.shape[:-1], len(values)), dtype=dtype
    ),
)

SCALED_MM: dict[str, Callable[..., Tensor]] = {
    "cutlass": _cutlass_scaled_mm,
    "triton": _triton_scaled_mm,
    "reference": torch.ops.w4a8.reference_scaled_mm,
}
