"""`mxfp4`, as gpt-oss has it: only the routed experts, with all of a layer's in one tensor."""

from dataclasses import replace
from typing import Any

from ...kernels.quant_types import MXFP4
from ..headers import Headers
from ..names import EXPERT
from ..scheme import Delegated, Role, Scheme, StockConfig
from . import fp4
from .fields import check_known


class Mxfp4:
    kv_cache: StockConfig | None = None

    def __init__(self, config: dict[str, Any], headers: Headers) -> None:
        check_known(config, {"modules_to_not_convert", "dequantize"})  # the tensors show what is quantized
        flat = fp4.mxfp4(Delegated("gpt_oss_mxfp4", {}, MXFP4), "weight_blocks", "weight_scales")
        self.sole = replace(
            flat, tensors=tuple(replace(s, in_groups=s.role is Role.CODES) for s in flat.tensors)
        )

    def covers(self, module: str) -> bool:
        return EXPERT.fullmatch(module) is not None

    def scheme(self, module: str) -> Scheme | Delegated:
        return self.sole
