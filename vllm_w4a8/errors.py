"""The plugin's name, its log, and the ways in which it turns a checkpoint down."""

import functools
import logging
import reprlib
from collections.abc import Sequence
from typing import NoReturn

NAME = "w4a8_moe"
RESTART = "Start the engine from these weights."

# Under `vllm`, so that it is printed and configured with vLLM's own log.
logger = logging.getLogger(f"vllm.{NAME}")

_BRIEF = reprlib.Repr()
_BRIEF.maxstring, _BRIEF.maxlevel = 200, 2
brief = _BRIEF.repr  # of a value from a config, which may be of any size


class NotInCpuMode(NotImplementedError):
    """A feature that needs one of vLLM's compiled kernels."""

    def __str__(self) -> str:
        return f"CPU mode (W4A8_CPU=1) does not support {self.args[0]}"


@functools.cache
def warn_once(message: str) -> None:
    logger.warning("%s", message)


def refuse(what: str, way_out: str = "Without --quantization, vLLM uses its own method.") -> NoReturn:
    """For a checkpoint that may be sound."""
    raise ValueError(f"{NAME} cannot serve a checkpoint with {what[:600]}. {way_out}")


def damaged(what: str) -> NoReturn:
    """For tensors that are missing, misshapen or not finite."""
    raise ValueError(f"{NAME}: {what}. Download or export the checkpoint again.") from None


class Mislabelled(ValueError):
    """A tensor that may be sound, but is not what the config says. The message ends in the way out."""


def cannot_load(name: str, error: ValueError) -> NoReturn:
    if isinstance(error, Mislabelled):
        raise ValueError(f"{NAME}: cannot load {name}: {error}.") from None
    damaged(f"cannot load {name}: {error}")


def listed(names: Sequence[str]) -> str:
    """The first few names, for a message."""
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
