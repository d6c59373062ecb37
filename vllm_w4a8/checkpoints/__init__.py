"""One reader for each checkpoint format."""

from collections.abc import Callable
from typing import Any

from ..options import NAME
from .compressed_tensors import CompressedTensorsReader
from .scheme import Reader
from .unquantized import UnquantizedReader

# Keyed by `quant_method` in the checkpoint's `quantization_config`.
_READERS: dict[str, Callable[[dict[str, Any]], Reader]] = {"compressed-tensors": CompressedTensorsReader}


def reader_for(quantization_config: dict[str, Any] | None) -> Reader:
    """The reader of a checkpoint with this `quantization_config`."""
    if quantization_config is None:
        return UnquantizedReader()
    method = quantization_config.get("quant_method")
    if method not in _READERS:
        raise ValueError(
            f"{NAME} cannot read a checkpoint with quant_method {method!r}. It reads unquantized and "
            f"{', '.join(_READERS)} checkpoints; without --quantization, vLLM uses its own method."
        )
    return _READERS[method](quantization_config)
