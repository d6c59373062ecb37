"""The device that the quantizer runs on."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from .. import cpu


def choose_device(name: str | None) -> torch.device:
    if name == "cpu" or (name is None and cpu.enabled()):
        return torch.device("cpu")
    if name is not None and not re.fullmatch(r"cuda(:\d+)?", name):
        raise ValueError(f"the device must be cpu, cuda or cuda:N, not {name!r}")
    device = torch.device(name or "cuda")
    if (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"PyTorch finds no GPU {device}. To quantize on the CPU, give --device cpu.")
    return device


@contextmanager
def computing_on(device: torch.device) -> Iterator[None]:
    """On a GPU, Triton launches there, and float32 products use TF32: their inputs were 16-bit anyway."""
    if device.type == "cpu":
        yield
        return
    precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        with torch.cuda.device(device):
            yield
    finally:
        torch.set_float32_matmul_precision(precision)
