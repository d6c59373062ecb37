"""The ops that the plugin calls. Each runs its GPU kernels, or its PyTorch reference if asked to.

All but `moe` are opaque to torch.compile, and that runs inside vLLM's own opaque op.
A dynamic activation scale is float32 [..., 1]; a static one has one element.
"""

from .dense import linear
from .experts import fuses_top_k, moe, moe_scratch_bytes
from .norm_blocks import rms_norm_quant_blocks
from .norm_quant import quantize, rms_norm_quant, rms_norm_route
from .preparation import folds, prepare, weight_format

__all__ = [
    "folds",
    "fuses_top_k",
    "linear",
    "moe",
    "moe_scratch_bytes",
    "prepare",
    "quantize",
    "rms_norm_quant",
    "rms_norm_quant_blocks",
    "rms_norm_route",
    "weight_format",
]
