"""The back ends: one for each GPU generation with kernels of its own, Triton for the rest, and PyTorch."""

from ..weights import WeightFormat
from .ampere import Ampere
from .base import Backend, GpuBackend
from .hopper import Hopper
from .portable import Triton
from .pytorch import Reference

HOPPER, AMPERE, TRITON, REFERENCE = Hopper(), Ampere(), Triton(), Reference()
# A card gets the first that runs on it. Ampere's has only been interpreted, so it must be asked for by name.
ON_GPU: dict[str, GpuBackend] = {backend.name: backend for backend in (HOPPER, TRITON, AMPERE)}
_ALL: dict[str, Backend] = {**ON_GPU, REFERENCE.name: REFERENCE}


def for_capability(capability: int) -> GpuBackend:
    """The default back end for a card, such as 90."""
    return next(backend for backend in ON_GPU.values() if backend.runs_on(capability))


def of(form: WeightFormat) -> Backend:
    try:
        return _ALL[form.backend]
    except KeyError:
        raise ValueError(f"the back end must be one of {list(_ALL)}, not {form.backend!r}") from None


def on_gpu(form: WeightFormat) -> GpuBackend:
    """`of`, for a format whose back end launches kernels."""
    return ON_GPU[form.backend]
