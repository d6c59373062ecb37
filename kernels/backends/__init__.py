"""The back ends: one for each GPU generation with kernels of its own, Triton for the rest, and PyTorch."""

from ..weights import WeightFormat
from .ampere import Ampere
from .base import Backend, GpuBackend
from .hopper import Hopper
from .portable import Triton
from .pytorch import Reference

HOPPER, AMPERE, TRITON, REFERENCE = Hopper(), Ampere(), Triton(), Reference()
ON_GPU: dict[str, GpuBackend] = {backend.name: backend for backend in (HOPPER, AMPERE, TRITON)}
_ALL: dict[str, Backend] = {**ON_GPU, REFERENCE.name: REFERENCE}


def for_capability(capability: int) -> GpuBackend:
    """The default back end for a card, such as 90. Of ours, only Triton has 10.x's and 11.x's own MMA."""
    by_major: dict[int, GpuBackend] = {8: AMPERE, 9: HOPPER, 12: AMPERE}
    return by_major.get(capability // 10, TRITON)


def of(form: WeightFormat) -> Backend:
    try:
        return _ALL[form.backend]
    except KeyError:
        raise ValueError(f"the back end must be one of {list(_ALL)}, not {form.backend!r}") from None


def on_gpu(form: WeightFormat) -> GpuBackend:
    """`of`, for a format whose back end launches kernels."""
    return ON_GPU[form.backend]
