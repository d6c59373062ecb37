"""`w4afp8`: signed INT4 routed experts with FP8 activations, and block FP8 elsewhere, which goes to vLLM."""

from typing import Any

import torch
from torch import Tensor

from ...errors import Mislabelled
from ...kernels.quant_types import FP8, PER_TENSOR, QuantType
from ..headers import Headers
from ..scheme import Delegated, Matrix, Role, Scheme, TensorSpec
from . import packing
from .fields import int4_type
from .fp8 import Fp8
from .modelopt import flattened

_EXPERTS = ".experts."
# Of NVIDIA's script and SGLang's config. The tensors show what is quantized, and which scales are static.
_HARMLESS = {
    *("quantization", "quant_algo", "kv_cache_quant_algo", "producer", "exclude_modules", "ignore"),
    *("linear_activation_scheme", "moe_activation_scheme"),
}


class W4AFp8(Fp8):
    def __init__(self, config: dict[str, Any], headers: Headers) -> None:
        config = {key: value for key, value in flattened(config).items() if key not in _HARMLESS}
        # Whatever the config says of activations, the linears have no static scales.
        block = config.get("weight_block_size") or [128, 128]
        super().__init__(config | {"activation_scheme": "dynamic", "weight_block_size": block}, headers)
        # Only the tensors show which layers' experts were calibrated. A draft layer's may not be.
        self.calibrated = {_layer(name) for name in headers if name.endswith(".input_scale")}
        # A draft layer's experts may have stayed in FP8.
        self.in_fp8 = {
            n.removesuffix(".weight") for n, header in headers.items() if header.dtype == FP8.dtype
        }
        stored = (
            TensorSpec("weight", Role.CODES, torch.int8, _codes, (1, 2)),
            TensorSpec("weight_scale_inv", Role.SCALES),  # a multiplier, despite its name
        )
        weight, unseen = int4_type(config), TensorSpec("input_scale", Role.OTHER, decode=_unseen, kept=False)
        self.static = Scheme((*stored, packing.INPUT_SCALE), weight, QuantType(FP8, PER_TENSOR))
        self.dynamic = Scheme((*stored, unseen), weight, QuantType(FP8))

    def scheme(self, module: str) -> Scheme | Delegated:
        if _EXPERTS not in module or module in self.in_fp8:
            return super().scheme(module)
        return self.static if _layer(module) in self.calibrated else self.dynamic


def _layer(name: str) -> str:
    return name.rpartition(_EXPERTS)[0]


def _codes(pairs: Tensor, matrix: Matrix) -> Tensor:
    return pairs.view(torch.uint8) ^ 0x88  # two's complement to value + 8


def _unseen(scale: Tensor, matrix: Matrix) -> Tensor:
    raise Mislabelled("static scales are found by safetensors headers. Load it from files that have them")
