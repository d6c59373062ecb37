"""What the headers in `common/` are compiled for."""

from typing import NamedTuple

import torch

from ..moe import Activation, Routing, Scoring, TopK
from ..moe.epilogue import FUNCTIONS
from ..moe.routing import SCORES, SOFTMAX
from ..quant_types import FP4, FP8, Element, QuantType
from ..utils import ceil_div
from ..weights import WeightFormat


class Numerics(NamedTuple):
    """For dequantize.cuh, activation.cuh and rounding.cuh: one GEMM's types, and what follows its sums."""

    weight: QuantType
    scale_words: int
    inputs: Element
    model_dtype: torch.dtype
    activation: Activation | None
    biased: bool

    @classmethod
    def of(
        cls, form: WeightFormat, model_dtype: torch.dtype, activation: Activation | None, biased: bool
    ) -> "Numerics":
        return cls(form.weight, form.scale_words, form.activation.element, model_dtype, activation, biased)

    def macros(self) -> dict[str, float]:
        if self.model_dtype not in (torch.bfloat16, torch.float16):
            raise ValueError(f"the CUDA kernels write bfloat16 or float16, not {self.model_dtype}")
        a = self.activation or Activation(gated=False)
        return {
            "FP4": self.weight.element == FP4,
            "GROUP": self.weight.group.k or 0,
            "FP8": self.inputs == FP8,
            "BF16": self.model_dtype == torch.bfloat16,
            "BIASED": self.biased,
            "ACTIVATES": self.activation is not None,
            "GATED": a.gated,
            "FUNCTION": FUNCTIONS.index(a.function),
            "ALPHA": float(a.alpha),
            "BETA": float(a.beta),
            "LIMIT": float(a.limit or 0),
            "CLAMPS_RESULT": a.clamps_result,
            "GATE_CAP": float(a.gate_cap),
            "UP_CAP": float(a.up_cap or 0),
        }


class RouterKind(NamedTuple):
    """For top_k.cuh."""

    logit_dtype: torch.dtype
    experts: int
    scoring: Scoring = SOFTMAX
    bias_dtype: torch.dtype | None = None
    scale_dtype: torch.dtype | None = None

    @classmethod
    def of(cls, routing: Routing) -> "RouterKind":
        if isinstance(routing, TopK):
            return cls(torch.float32, 1)
        dtypes = (None if given is None else given.dtype for given in (routing.bias, routing.expert_scales))
        return cls(routing.logits.dtype, routing.logits.shape[1], routing.scoring, *dtypes)

    def macros(self) -> dict[str, float]:
        plain, scoring = self.scoring.is_plain(self.bias_dtype is not None), self.scoring
        scored = {
            "SCORE": SCORES.index(scoring.function),
            "GROUPS": scoring.groups,
            "TOP_GROUPS": scoring.top_groups,
            "GROUP_EXPERTS": self.experts // scoring.groups,
            "ROUTED_SCALE": float(scoring.scale),
            "CHOICE_BIAS_BYTES": self.bias_dtype.itemsize if self.bias_dtype else 0,
            "CHOICE_BIAS_BF16": self.bias_dtype == torch.bfloat16,
        }
        return {
            "LOGIT_BYTES": self.logit_dtype.itemsize,
            "LOGIT_BF16": self.logit_dtype == torch.bfloat16,
            "PER_LANE": ceil_div(self.experts, 32),
            "EXPERT_SCALE_BYTES": self.scale_dtype.itemsize if self.scale_dtype else 0,
            "EXPERT_SCALE_BF16": self.scale_dtype == torch.bfloat16,
            "PLAIN": plain,
            **({} if plain else scored),
        }
