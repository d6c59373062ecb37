"""Residual add, RMSNorm and per-token quantization: our one kernel, and vLLM's two or one."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from vllm import _custom_ops as vllm_ops

from vllm_w4a8.kernels import ops

from .reference import EPSILON, rms_norm
from .shapes import NORM_SHAPES
from .timing import CALLS, DEVICE, ON_GPU, Case, GraphBenchmark, worst_row_error

Outputs = tuple[Tensor, ...]  # q, scale, the new residual, and anything else that was written


def _ours(dtype: torch.dtype, keep_normed: bool, x: Tensor, residual: Tensor, weight: Tensor) -> Outputs:
    q, scale, normed, total = ops.rms_norm_quant(
        x, residual, weight, EPSILON, False, dtype, keep_normed=keep_normed, reference=not ON_GPU
    )
    assert total is not None
    return (q, scale, total) if normed is None else (q, scale, total, normed)


def _separate(dtype: torch.dtype, x: Tensor, residual: Tensor, weight: Tensor) -> Outputs:
    vllm_ops.fused_add_rms_norm(x, residual, weight, EPSILON)
    if dtype == torch.int8:
        return *vllm_ops.scaled_int8_quant(x)[:2], residual
    return *vllm_ops.scaled_fp8_quant(x, use_per_token_if_dynamic=True), residual


def _fused(dtype: torch.dtype, x: Tensor, residual: Tensor, weight: Tensor) -> Outputs:
    return *vllm_ops.rms_norm_dynamic_per_token_quant(x, weight, EPSILON, dtype, residual=residual), residual


# The op, and the bytes that an element needs: x and the residual in, the residual and q out.
_VARIANTS: dict[str, tuple[Callable[[Tensor, Tensor, Tensor], Outputs], int]] = {
    "ours-int8": (partial(_ours, torch.int8, False), 7),
    "ours-fp8": (partial(_ours, torch.float8_e4m3fn, False), 7),
    "ours-int8-router": (partial(_ours, torch.int8, True), 9),  # and the 16-bit values that a router reads
    "vllm-int8": (partial(_separate, torch.int8), 7),
    "vllm-fp8": (partial(_separate, torch.float8_e4m3fn), 7),
    "vllm-int8-fused": (partial(_fused, torch.int8), 7),
    "vllm-fp8-fused": (partial(_fused, torch.float8_e4m3fn), 7),
}


def _calls(variant: str, inputs: Tensor, weight: Tensor) -> list[Outputs]:
    """Keeping every output gives each call memory of its own, so that writes cannot stay in the L2 cache."""
    return [_VARIANTS[variant][0](x, residual, weight) for x, residual in inputs]


def _error(original: Tensor, weight: Tensor, outputs: list[Outputs]) -> float:
    q, scale, residual = outputs[-1][:3]
    total = original.float().sum(0)
    got = torch.cat((q.float() * scale, residual.float()))
    return worst_row_error(got, torch.cat((rms_norm(total) * weight, total)))


def _restore(inputs: Tensor, original: Tensor) -> None:
    inputs.copy_(original)


class Benchmark(GraphBenchmark):
    def cases(self, shape: str, checked: bool) -> list[Case]:
        hidden, cases = NORM_SHAPES[shape], []
        for tokens in self.job.tokens:
            torch.manual_seed(tokens)
            weight = (torch.rand(hidden, device=DEVICE) + 0.5).bfloat16()
            original = torch.randn(2, tokens, hidden, device=DEVICE, dtype=torch.bfloat16)
            inputs = original.repeat(CALLS if checked else 1, 1, 1, 1)  # vLLM's ops overwrite these
            for variant in self.job.variants:
                moved = tokens * hidden * _VARIANTS[variant][1]
                row = {"backend": variant, "shape": shape, "tokens": tokens, "bytes": moved}
                calls, error = partial(_calls, variant, inputs, weight), partial(_error, original, weight)
                cases.append(Case(row, calls, error, restore=partial(_restore, inputs, original)))
        return cases
