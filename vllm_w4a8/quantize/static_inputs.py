"""Per-tensor input scales, and the smoothing (Xiao et al., 2023) that INT8 needs before it can use one."""

import torch
from torch import Tensor, nn

from ..architectures import ATTENTION_NORM
from .plan import ATTENTION_READERS

# The step that the largest calibration value gets. FP8 has range to spare, so it leaves room for other text.
_PEAK_STEP = {"fp8": 448 / 4, "int8": 127.0}
_MOST_SMOOTHING = 5  # in powers of two

_MLP_READERS = ("gate_proj", "up_proj", "gate_up_proj", "gate", "router", "shared_expert_gate")


def scales_intermediates(kind: str | None) -> bool:
    """Whether an expert's intermediate gets a static scale. Its range varies too much by token for INT8."""
    return kind == "fp8"


def input_scales(peaks: Tensor, kind: str) -> Tensor:
    """Scales [E, 1] for inputs whose largest values were `peaks` [E].

    An expert that saw few tokens, or none, has not shown its range, so it gets at least the median one.
    """
    typical = peaks.masked_fill(peaks == 0, torch.nan).nanmedian().nan_to_num(1.0)
    return (peaks.maximum(typical) / _PEAK_STEP[kind])[:, None]


def _smoothing(peaks: Tensor) -> Tensor:
    """Divisors [K] that take outsized channels halfway, in the logarithm, to the median channel.

    They are powers of two, so moving them between 16-bit weights rounds nothing.
    """
    excess = peaks / peaks.median().clamp(min=1e-30)
    return (excess.log2() / 2).round().clamp(0, _MOST_SMOOTHING).exp2()


def smooth_norm(
    layer: nn.Module, norm: str, peaks: Tensor, offset: float, dtype: torch.dtype
) -> tuple[Tensor, list[str]]:
    """Divide a norm's output by `_smoothing`, and make up for it in every reader, routers included.

    The norm multiplies by `offset` plus its weight, stored as `dtype`. Returns the factors [K] that the
    readers' columns got, and the changed parameters' names.
    """
    weight = layer.get_parameter(f"{norm}.weight")
    before = weight.float() + offset
    smoothed = (before / _smoothing(peaks) - offset).to(dtype)
    after = smoothed.float() + offset
    weight.copy_(torch.where(after == 0, weight, smoothed))
    factors = torch.where(after == 0, 1, before / after)
    readers = ATTENTION_READERS if norm == ATTENTION_NORM else _MLP_READERS
    changed = [f"{norm}.weight"]
    for name, parameter in layer.named_parameters():
        if name.removesuffix(".weight").rpartition(".")[2] in readers:
            parameter.mul_(factors)
            changed.append(name)
    return factors, changed
