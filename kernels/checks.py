"""Arguments that the kernels would misread are refused here, by their types and shapes alone."""

import torch
from torch import Tensor

from .experts import fuses_top_k
from .routing import Chosen, Logits
from .variants import InputMap, Variant
from .weights import KernelWeight, WeightFormat


def check_moe(
    tokens: int,
    gate_up: KernelWeight,
    down: KernelWeight,
    routing: Chosen | Logits,
    out: Tensor,
    variant: Variant | None,
) -> None:
    first, second = gate_up.format, down.format
    halves = 2 if variant is None or variant.activation.gated else 1
    wanted = (first.experts, first.rows // halves, first.dtype, first.reference, first.gated)
    if wanted != (second.experts, second.columns, second.dtype, second.reference, variant is None):
        raise ValueError(f"these are not a gate/up weight and its down weight: {first} and {second}")
    if variant is not None:
        check_vectors(variant.gate_up_bias, None, (first.experts,), first.rows, "gate/up bias")
        check_vectors(variant.down_bias, None, (first.experts,), second.rows, "down bias")
        check_vectors(
            variant.down_factors, torch.float32, (first.experts,), second.columns, "pre-quant scale"
        )
        if (adapter := variant.adapter) is not None:
            width = first.rows if adapter.order is None else adapter.gate_up.shape[-1]
            check_vectors(adapter.gate_up, out.dtype, (tokens * routing.shape[1],), width, "adapter's terms")
            check_vectors(adapter.order, torch.int32, (first.experts,), second.columns, "adapter's order")
    if routing.shape[0] != tokens or out.shape != (tokens, second.rows) or out.stride(1) != 1:
        raise ValueError(
            f"{tokens} tokens do not fit a routing of shape {routing.shape} and an output of shape "
            f"{tuple(out.shape)} with strides {out.stride()}"
        )
    if isinstance(routing, Logits) and not fuses_top_k(first, routing.logits.shape[1], routing.top_k):
        raise ValueError(
            f"the {first.backend} kernels cannot choose {routing.top_k} of these experts themselves"
        )


def check_map(inputs: InputMap, experts: int, columns: int, x: Tensor, static_scale: Tensor | None) -> None:
    check_vectors(inputs.order, torch.int32, (1, experts), columns, "input order")
    check_vectors(inputs.factors, torch.float32, (1, experts), columns, "pre-quant scale")
    if inputs.order is None and x.shape[-1] != columns:
        raise ValueError(f"the weight takes rows of {columns}, not of {x.shape[-1]}")
    if static_scale is not None:
        check_scale(static_scale, 1, "static")


def check_vectors(
    vectors: Tensor | None, dtype: torch.dtype | None, counts: tuple[int, ...], width: int, what: str
) -> None:
    if vectors is None:
        return
    fits = vectors.shape in [(count, width) for count in counts] and vectors.is_contiguous()
    if not fits or dtype not in (None, vectors.dtype):
        raise ValueError(
            f"the {what} must be contiguous {dtype or 'floats'} of shape {(counts[-1], width)}, "
            f"not {vectors.dtype} {tuple(vectors.shape)}"
        )


def check_input(q: Tensor, form: WeightFormat) -> None:
    if q.dtype != form.dtype or q.shape[-1] != form.columns:
        raise ValueError(
            f"the weight takes {form.dtype} rows of {form.columns}, not {q.dtype} of {q.shape[-1]}"
        )


def check_scale(scale: Tensor, count: int, what: str) -> None:
    if scale.dtype != torch.float32 or scale.numel() not in (1, count) or not scale.is_contiguous():
        raise ValueError(
            f"the {what} scale must be contiguous float32 with 1 or {count} elements, "
            f"not {scale.dtype} {tuple(scale.shape)}"
        )
