"""Seeded INT4 weights, their float values, and the tensors that each kind of checkpoint stores for them."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from .backends import GROUP, Backend
from .plan import Experts
from .timing import DEVICE

_CODE_RMS = (56 / 3) ** 0.5  # of -7..7
_FP8_MAX = 448
_STATIC_RANGE = 32  # holds inputs of variance 1, and the products of gate and up

Tensors = Iterator[tuple[str, Tensor]]


def seeded(name: str) -> torch.Generator:
    return torch.Generator(DEVICE).manual_seed(zlib.crc32(name.encode()))


@dataclass(frozen=True)
class Matrix:
    codes: Tensor  # uint8 [..., N, K / 2]: value + 8, the first column in the low nibble
    scales: Tensor  # bfloat16 [..., N, K / GROUP]

    @classmethod
    def generate(cls, name: str, *shape: int, gain: float = 1.0) -> "Matrix":
        """A weight [..., N, K] that multiplies the size of its input by `gain`."""
        *rows, columns = shape
        generator = seeded(name)
        codes = torch.empty(*rows, columns // 2, dtype=torch.uint8, device=DEVICE)
        scales = torch.empty(*rows, columns // GROUP, dtype=torch.float32, device=DEVICE)
        # No -8: a mean other than zero builds up over a model's layers, until all tokens look alike.
        codes.random_(1, 16, generator=generator)
        codes.add_(torch.empty_like(codes).random_(1, 16, generator=generator), alpha=16)
        scales.uniform_(2 / 3, 4 / 3, generator=generator)
        return cls(codes, (scales * (gain / _CODE_RMS / columns**0.5)).bfloat16())

    def __getitem__(self, expert: int) -> "Matrix":
        return Matrix(self.codes[expert], self.scales[expert])

    def floats(self) -> Tensor:
        values = torch.stack((self.codes & 15, self.codes >> 4), -1).view(*self.scales.shape, GROUP)
        return values.float().sub_(8).mul_(self.scales[..., None]).flatten(-2)

    def stored(self, backend: Backend) -> Tensors:
        """One matrix as compressed-tensors saves it."""
        if backend.weight_bits == 4:
            codes = self.codes
            if backend.wants_minus_eight:  # one weight is too few for the output check to notice
                codes = codes.clone()
                codes.view(-1)[0] &= 0xF0
            yield "weight_packed", codes.view(torch.int32)
            yield "weight_scale", self.scales
        elif backend.weight_bits == 8:
            floats = self.floats()
            scales = floats.abs().amax(-1, keepdim=True) / _FP8_MAX
            yield "weight", (floats / scales).to(torch.float8_e4m3fn)
            yield "weight_scale", scales
        else:
            yield "weight", self.floats().bfloat16()
        if backend.static:
            yield "input_scale", self.scales.new_full((1,), _STATIC_RANGE / _FP8_MAX, dtype=torch.float32)


@dataclass(frozen=True)
class ExpertWeights:
    gate: Matrix
    up: Matrix
    down: Matrix

    @classmethod
    def generate(cls, name: str, shape: Experts, gain: float = 1.0) -> "ExpertWeights":
        hidden, intermediate, count, _ = shape
        return cls(
            Matrix.generate(f"{name}.gate", count, intermediate, hidden),
            Matrix.generate(f"{name}.up", count, intermediate, hidden),
            Matrix.generate(f"{name}.down", count, hidden, intermediate, gain=gain),
        )

    def stored(self, backend: Backend) -> Tensors:
        for expert in range(len(self.gate.codes)):
            for leaf, matrix in (("gate_proj", self.gate), ("up_proj", self.up), ("down_proj", self.down)):
                for name, tensor in matrix[expert].stored(backend):
                    yield f"{expert}.{leaf}.{name}", tensor
