"""GPTQ for MoE and dense models, a layer at a time, to a compressed-tensors checkpoint."""

from collections.abc import Sequence
from os import PathLike
from typing import Any

from .settings import Settings

__all__ = ["Settings", "quantize"]


def quantize(
    model: str | PathLike[str],
    out: str | PathLike[str],
    calibration: str | PathLike[str] | None = None,
    settings: Settings | None = None,
    *,
    device: str | None = None,
    overwrite: bool = False,
    progress: bool = True,
    engine_arguments: Sequence[str] = (),
) -> dict[str, Any]:
    """Quantize `model`, a folder or hub name, into the new folder `out`, and return the report.

    `calibration` is a file, a folder or a hub data set. Without one the model writes its own, in an engine
    with these `engine_arguments` of `vllm serve`. An interrupted run goes on from what it had saved.
    """
    from .pipeline import run  # the command line imports this package without waiting for PyTorch

    if calibration is not None and engine_arguments:
        raise ValueError(
            f"unrecognized arguments: {' '.join(engine_arguments)}. With --calibration, no engine runs."
        )
    data = tuple(engine_arguments) if calibration is None else str(calibration)
    return run(str(model), str(out), data, settings or Settings(), device, overwrite, progress)
