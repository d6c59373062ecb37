"""The descriptor of a norm's call."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(kw_only=True, slots=True)
class Norm:
    """Residual add, RMSNorm and quantization of rows x [..., H]; see `reference.norm`.

    The outputs are contiguous. What is None switches its step off.
    """

    residual: Tensor | None
    weight: Tensor | None  # [H]
    eps: float
    zero_centered: bool  # the weight is Gemma's, which scales by 1 + weight
    static_scale: Tensor | None = None
    pre_quant_scale: Tensor | None = None  # [1, H]; it reaches q but not the normed values
    group_size: int | None = None  # the columns that share a dynamic scale; None: a whole row
    q: Tensor | None = None
    scales: Tensor | None = None  # dynamic ones: [..., 1], or with a `group_size` [groups, rows]
    normed: Tensor | None = None
    total: Tensor | None = None  # the new residual, if there is an old one
