"""Which unquantized linears get our GEMV for a few tokens."""

from torch import nn
from vllm import envs
from vllm.config import VllmConfig
from vllm.model_executor.layers.linear import LinearBase

from ..checkpoints.names import Kind
from ..layers.float_gemv import offer_gemv
from ..layers.target import Target
from ..options import Options
from ..planning.layers import kind_of

# A shared expert runs in the decode kernels, or beside them on a second stream.
_KINDS = Kind.ATTENTION, Kind.LINEAR_ATTENTION, Kind.MLP


def use_gemv(model: nn.Module, config: VllmConfig, options: Options, target: Target) -> None:
    """It gains by PDL, and is measured only on Hopper. Its sums have another order than a batch's GEMM."""
    if target.capability != 90 or options.kernels != "auto" or options.hoist is False:
        return
    if envs.VLLM_BATCH_INVARIANT or config.lora_config:
        return
    for name, layer in model.named_modules():
        if isinstance(layer, LinearBase) and kind_of(layer, name) in _KINDS:
            offer_gemv(layer, target.capability)
