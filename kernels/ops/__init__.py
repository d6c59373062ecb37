"""The ops that the plugin calls. Each runs its GPU kernels, or its PyTorch reference if asked to.

They are opaque to torch.compile, but for `moe`, `gemv` and `quantize_within_op`, which run in other ops.
A dynamic activation scale is float32 [..., 1]; a static one has one element.
"""

from .dense import linear
from .experts import fuses_norm, fuses_top_k, load_norm, load_shared, moe, moe_scratch_bytes, shared_tokens
from .gemv import gemv, gemv_heights, gemv_tokens
from .norm import new_norm, rms_norm, run_norm
from .norm_blocks import rms_norm_quant_blocks
from .norm_quant import max_routed_tokens, quantize, quantize_within_op, rms_norm_quant, rms_norm_route
from .preparation import folds, prepare, weight_format

__all__ = [
    "folds",
    "fuses_norm",
    "fuses_top_k",
    "gemv",
    "gemv_heights",
    "gemv_tokens",
    "linear",
    "load_norm",
    "load_shared",
    "max_routed_tokens",
    "moe",
    "moe_scratch_bytes",
    "new_norm",
    "prepare",
    "quantize",
    "quantize_within_op",
    "rms_norm",
    "rms_norm_quant",
    "rms_norm_quant_blocks",
    "rms_norm_route",
    "run_norm",
    "shared_tokens",
    "weight_format",
]
