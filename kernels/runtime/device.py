"""What the launchers need to know about the card. Tensors on the CPU mean an interpreter."""

import functools
import logging
import os
from typing import NamedTuple

import torch

logger = logging.getLogger("vllm.w4a8_moe")

_SWITCH = "W4A8_CAPABILITY"
_OLDER = {"8.0": 80, "8.6": 86, "8.9": 89}


class Card(NamedTuple):
    capability: int  # whose code it runs
    multiprocessors: int
    megahertz: float
    bytes_per_microsecond: float  # the memory's bandwidth, by the datasheet


# It has FP8 and the least shared memory, and thread blocks must take turns.
_INTERPRETED = Card(89, 3, 1500.0, 30_000.0)
_SMALL_CARD = 1500.0, 250_000.0  # the rates where a driver reports 0, as for memory shared with the CPU


def real_capability(device: torch.device) -> int:
    """90 for Hopper, and 0 for the CPU."""
    major, minor = torch.cuda.get_device_capability(device) if device.type == "cuda" else (0, 0)
    return 10 * major + minor


@functools.cache
def acting_capability(real: int) -> int:
    """The card's own, unless `W4A8_CAPABILITY` has a Hopper card run an older generation's code."""
    if not real or not (wanted := os.environ.get(_SWITCH)):
        return real
    if wanted not in _OLDER or real != 90:
        raise ValueError(
            f"{_SWITCH} can be {', '.join(_OLDER)} on a card of compute capability 9.0; "
            f"it is {wanted!r}, on one of {real / 10}"
        )
    logger.warning("w4a8_moe: %s makes this card run the kernels for compute capability %s", _SWITCH, wanted)
    return _OLDER[wanted]


@functools.cache
def capability(device: torch.device) -> int:
    return acting_capability(real_capability(device))


def shared_bytes(capability: int) -> int:
    """The most shared memory that one thread block may have. A multiprocessor has 1 KiB more."""
    return (163 if capability in (80, 87) else 227 if 90 <= capability < 120 else 99) * 1024


@functools.cache
def card(device: torch.device) -> Card:
    if device.type != "cuda":
        return _INTERPRETED
    found = torch.cuda.get_device_properties(device)  # rates are in kHz, and memory transfers twice a clock
    bandwidth = 2 * found.memory_clock_rate * found.memory_bus_width / 8000
    rates = found.clock_rate / 1000 or _SMALL_CARD[0], bandwidth or _SMALL_CARD[1]
    return Card(capability(device), found.multi_processor_count, *rates)


def multiprocessors(device: torch.device) -> int:
    return card(device).multiprocessors


def triton_options(device: torch.device) -> dict[str, int]:
    """Arguments for every Triton launch. ARCH selects inline PTX and PDL.

    Without contraction, a result does not depend on how the compiler treats one tile or another.
    """
    arch = capability(device)
    return {"ARCH": arch, "enable_fp_fusion": False, "launch_pdl": arch >= 90}
