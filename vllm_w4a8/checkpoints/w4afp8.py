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
        super().__init__({"activation_scheme": "dynamic", "weight_block_size": [128, 128]} | config, headers)
        # The config does not say whether the experts were calibrated.
        static = any(_EXPERTS in name and name.endswith(".input_scale") for name in headers)
        # A draft layer's experts may have stayed in FP8.
        self.in_fp8 = {
            n.removesuffix(".weight") for n, header in headers.items() if header.dtype == common.FP8
        }
        stored = (
            Stored("weight", Role.CODES, torch.int8, _codes, (1, 2)),
            Stored("weight_scale_inv", Role.SCALES),  # a multiplier, despite its name
            common.INPUT_SCALE if static else Stored("input_scale", Role.OTHER, decode=_unseen, kept=False),
        )
        self.experts = Scheme(stored, 4, common.group_size(config), common.FP8)

    def scheme(self, module: str) -> Scheme | Foreign:
        return self.experts if _EXPERTS in module and module not in self.in_fp8 else super().scheme(module)


def _codes(pairs: Tensor, matrix: Matrix) -> Tensor:
    return pairs.view(torch.uint8) ^ 0x88  # two's complement to value + 8


def _unseen(scale: Tensor, matrix: Matrix) -> Tensor:
    raise ValueError(
        "static scales are found through safetensors headers, and this checkpoint's were not read"
    )
