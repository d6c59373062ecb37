"""Registers the ops that stand in for vLLM's MoE op, as `torch.ops.w4a8`."""

from collections.abc import Callable
from typing import Any

import torch
from vllm.utils.torch_utils import direct_register_custom_op

from ..kernels.ops.library import caller

_LIBRARY = torch.library.Library("w4a8", "FRAGMENT")


def register_moe_op(name: str, run: Callable[..., object], fake: Callable[..., object]) -> Callable[..., Any]:
    """They tell the norm's output by its address and strides, so Inductor must keep those."""
    direct_register_custom_op(
        name, run, fake_impl=fake, target_lib=_LIBRARY, tags=(torch.Tag.needs_exact_strides,)
    )
    return caller(name, run)
