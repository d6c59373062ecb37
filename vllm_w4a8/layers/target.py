"""The card that a model's layers are made for."""

from dataclasses import dataclass

from vllm.platforms import current_platform

from ..errors import NAME
from ..kernels import backends
from ..kernels.quant_types import FP8, INT8, Element
from ..kernels.runtime.device import acting_capability
from .byte_gemm import GEMV


@dataclass(frozen=True)
class Target:
    capability: int | None  # such as 90; None for CPU mode
    present: bool = True  # if not, `inspect` supposes it, and vLLM's own kernels for it are not at hand

    @classmethod
    def here(cls) -> "Target":
        if current_platform.is_cpu():
            return cls(None)
        capability = current_platform.is_cuda() and current_platform.get_device_capability()
        if not capability:
            raise ValueError(f"{NAME} runs on NVIDIA GPUs, not on {current_platform.device_name}")
        return cls(acting_capability(capability.to_int()))

    def __str__(self) -> str:
        return "in CPU mode" if self.capability is None else f"on compute capability {self.capability / 10}"

    def has(self, element: Element) -> bool:
        return element != FP8 or self.capability is None or self.capability >= 89

    @property
    def has_fp4_cores(self) -> bool:
        return (self.capability or 0) >= 100

    @property
    def default_activations(self) -> Element:
        """Compute capability 10.3 has only the old, slow MMA for INT8."""
        return FP8 if self.capability == 103 else INT8

    def backend(self, kernels: str) -> str:
        """For 4-bit weights, given the option `kernels`."""
        if self.capability is None:
            return backends.REFERENCE.name
        return backends.for_capability(self.capability).name if kernels == "auto" else kernels

    def byte_backend(self, element: Element, kernels: str) -> str:
        """For 8-bit weights; see `byte_gemm.SCALED_MM`."""
        if self.capability is None or kernels == backends.REFERENCE.name:
            return backends.REFERENCE.name
        if element == INT8 and self.capability >= 100:  # CUTLASS lacks it
            return "triton"
        return GEMV if element == INT8 and kernels != backends.TRITON.name else "cutlass"
