"""`w4afp8`: signed INT4 routed experts with FP8 activations, and block FP8 elsewhere, which goes to vLLM."""

from typing import Any

import torch
from torch import Tensor

from . import common
from .fp8 import Fp8
from .headers import Headers
from .scheme import Foreign, Matrix, Role, Scheme, Stored

_EXPERTS = ".experts."


class W4AFp8(Fp8):
    def __init__(self, config: dict[str, Any], headers: Headers) -> None:
        # Whatever the config says of activations, the linears have no static scales.
        block = config.get("weight_block_size") or [128, 128]
        super().__init__(config | {"activation_scheme": "dynamic", "weight_block_size": block}, headers)
        # Only the tensors show which layers' experts were calibrated. A draft layer's may not be.
        self.calibrated = {_layer(name) for name in headers if name.endswith(".input_scale")}
        # A draft layer's experts may have stayed in FP8.
        self.in_fp8 = {
            n.removesuffix(".weight") for n, header in headers.items() if header.dtype == common.FP8
        }
        stored = (
            Stored("weight", Role.CODES, torch.int8, _codes, (1, 2)),
            Stored("weight_scale_inv", Role.SCALES),  # a multiplier, despite its name
        )
        size, unseen = (
            common.group_size(config),
            Stored("input_scale", Role.OTHER, decode=_unseen, kept=False),
        )
        self.static = Scheme((*stored, common.INPUT_SCALE), 4, size, common.FP8)
        self.dynamic = Scheme((*stored, unseen), 4, size, common.FP8)

    def scheme(self, module: str) -> Scheme | Foreign:
        if _EXPERTS not in module or module in self.in_fp8:
            return super().scheme(module)
        return self.static if _layer(module) in self.calibrated else self.dynamic


def _layer(name: str) -> str:
    return name.rpartition(_EXPERTS)[0]


def _codes(pairs: Tensor, matrix: Matrix) -> Tensor:
    return pairs.view(torch.uint8) ^ 0x88  # two's complement to value + 8


def _unseen(scale: Tensor, matrix: Matrix) -> Tensor:
    raise ValueError(
        "static scales are found through safetensors headers, and this checkpoint's were not read"
    )
