"""What the launchers need to know about the card. Tensors on the CPU mean Triton's interpreter."""

import functools

import torch


@functools.cache
def capability(device: torch.device) -> int:
    """90 for Hopper, and 0 for the CPU."""
    major, minor = torch.cuda.get_device_capability(device) if device.type == "cuda" else (0, 0)
    return 10 * major + minor


@functools.cache
def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1


def triton_options(device: torch.device) -> dict[str, int]:
    """Arguments for every Triton launch. ARCH selects inline PTX and PDL.

    Without contraction, a result does not depend on how the compiler treats one tile or another.
    """
    arch = capability(device)
    return {"ARCH": arch, "enable_fp_fusion": False, "launch_pdl": arch >= 90}


@functools.cache
def bytes_per_microsecond(device: torch.device) -> float:
    """The memory's bandwidth by the datasheet: two transfers a clock, whose rate is in kHz."""
    card = torch.cuda.get_device_properties(device)
    return 2 * card.memory_clock_rate * card.memory_bus_width / 8000
