"""GPTQ for MoE and dense models, a layer at a time, to a compressed-tensors checkpoint."""

from os import PathLike
from typing import Any

from .settings import Settings

__all__ = ["Settings", "quantize"]


def quantize(
    model: str | PathLike[str],
    out: str | PathLike[str],
    calibration: str | PathLike[str],
    settings: Settings | None = None,
    *,
    device: str | None = None,
    overwrite: bool = False,
    progress: bool = True,
) -> dict[str, Any]:
    """Quantize `model`, a folder or hub name, into the new folder `out`, and return the report.

    `calibration` is a file, a folder or a hub data set. An interrupted run goes on from its last whole layer.
    """
    from .pipeline import run  # the command line imports this package without waiting for PyTorch

    return run(str(model), str(out), str(calibration), settings or Settings(), device, overwrite, progress)
