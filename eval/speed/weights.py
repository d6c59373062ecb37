"""Seeded 4-bit weights, their float values, and the tensors that each kind of checkpoint stores for them."""

import math
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from .backends import GROUP, Backend
from .shapes import Experts
from .timing import DEVICE

_CODE_RMS = (56 / 3) ** 0.5  # of -7..7
_FP8_MAX = 448
_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_E2M1_RMS = (sum(size**2 for size in _E2M1) / 8) ** 0.5
_BIAS_SIZE = 0.25
_STATIC_RANGE = 32  # holds inputs of variance 1, and the products of gate and up

Tensors = Iterator[tuple[str, Tensor]]


def seeded(name: str) -> torch.Generator:
    return torch.Generator(DEVICE).manual_seed(zlib.crc32(name.encode()))


def routing_bias(shape: Experts) -> Tensor:
    """Large enough to change many choices, and small enough to leave all experts in use."""
    bias = torch.empty(shape.number, dtype=torch.float32, device=DEVICE)
    return bias.normal_(std=0.01, generator=seeded("routing bias"))


def as_fp8(floats: Tensor) -> Tensors:
    """A float32 matrix as compressed-tensors saves it, with a scale for each channel."""
    scales = floats.abs().amax(-1, keepdim=True) / _FP8_MAX
    yield "weight", (floats / scales).to(torch.float8_e4m3fn)
    yield "weight_scale", scales


@dataclass(frozen=True)
class Matrix:
    codes: Tensor  # uint8 [..., N, K / 2]: value + 8, the first column in the low nibble
    scales: Tensor  # bfloat16 [..., N, K / group]

    @classmethod
    def generate(cls, name: str, *shape: int, gain: float = 1.0, group: int = GROUP) -> "Matrix":
        """A weight [..., N, K] that multiplies the size of its input by `gain`."""
        *rows, columns = shape
        generator = seeded(name)
        codes = torch.empty(*rows, columns // 2, dtype=torch.uint8, device=DEVICE)
        scales = torch.empty(*rows, columns // group, dtype=torch.float32, device=DEVICE)
        # No -8: a mean other than zero builds up over a model's layers, until all tokens look alike.
        codes.random_(1, 16, generator=generator)
        codes.add_(torch.empty_like(codes).random_(1, 16, generator=generator), alpha=16)
        scales.uniform_(2 / 3, 4 / 3, generator=generator)
        return cls(codes, (scales * (gain / _CODE_RMS / columns**0.5)).bfloat16())

    def __getitem__(self, expert: int) -> "Matrix":
        return Matrix(self.codes[expert], self.scales[expert])

    def floats(self) -> Tensor:
        values = torch.stack((self.codes & 15, self.codes >> 4), -1).view(*self.scales.shape, -1)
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
            yield from as_fp8(self.floats())
        else:
            yield "weight", self.floats().bfloat16()
        if backend.static:
            yield "input_scale", self.scales.new_full((1,), _STATIC_RANGE / _FP8_MAX, dtype=torch.float32)


@dataclass(frozen=True)
class Fp4Matrix:
    codes: Tensor  # uint8 [..., N, K / 2], the first column in the low nibble
    scales: Tensor  # E8M0 [..., N, K / 32], or E4M3 [..., N, K / 16]
    overall: float = 1.0  # NVFP4's global scale

    @classmethod
    def generate(cls, form: str, name: str, *shape: int, gain: float = 1.0) -> "Fp4Matrix":
        """As `Matrix.generate`, but that MXFP4's gain is the nearest that powers of two give."""
        *rows, columns = shape
        generator, unit = seeded(name), gain / _E2M1_RMS / columns**0.5
        codes = torch.empty(*rows, columns // 2, dtype=torch.uint8, device=DEVICE).random_(
            generator=generator
        )
        if form == "mxfp4":  # in most of gpt-oss's rows, the exponents span 2
            top = 127 + round(math.log2(1.5 * unit))
            exponents = codes.new_empty(*rows, columns // 32).random_(top - 2, top + 1, generator=generator)
            return cls(codes, exponents.view(torch.float8_e8m0fnu))
        scales = codes.new_empty(*rows, columns // 16, dtype=torch.float32)
        scales.uniform_(128, _FP8_MAX, generator=generator)
        return cls(codes, scales.to(torch.float8_e4m3fn), unit / 300)

    def __getitem__(self, expert: int) -> "Fp4Matrix":
        return Fp4Matrix(self.codes[expert], self.scales[expert], self.overall)

    def floats(self) -> Tensor:
        table = torch.tensor([*_E2M1, *(-size for size in _E2M1)], device=DEVICE) * self.overall
        values = table[torch.stack((self.codes & 15, self.codes >> 4), -1).int()]
        return values.view(*self.scales.shape, -1).mul_(self.scales.float()[..., None]).flatten(-2)

    def stored(self, backend: Backend) -> Tensors:
        """As DeepSeek-V4's loader passes it on, or as ModelOpt saves it."""
        yield "weight", self.codes
        yield "weight_scale", self.scales.view(torch.uint8) if backend.form == "mxfp4" else self.scales
        if backend.form == "nvfp4":
            yield "weight_scale_2", self.codes.new_tensor(self.overall, dtype=torch.float32)
            yield "input_scale", self.codes.new_tensor(_STATIC_RANGE / 6 / _FP8_MAX, dtype=torch.float32)


@dataclass(frozen=True)
class ExpertWeights:
    shape: Experts
    matrices: dict[str, Matrix | Fp4Matrix]  # by projection. gpt-oss's `gate_up_proj` alternates their rows
    biases: dict[str, Tensor]

    @classmethod
    def generate(cls, name: str, shape: Experts, gain: float = 1.0) -> "ExpertWeights":
        n, k = shape.intermediate, shape.hidden
        first = {"gate_up": 2 * n} if shape.is_gpt_oss else {"gate": n, "up": n} if shape.gated else {"up": n}
        sizes = {leaf: (rows, k, 1.0) for leaf, rows in first.items()} | {"down": (k, n, gain)}
        make: Callable[..., Matrix | Fp4Matrix] = partial(Matrix.generate, group=shape.group)
        if shape.form != "int4":
            make = partial(Fp4Matrix.generate, shape.form)
        matrices, biases = {}, {}
        for leaf, (rows, columns, size) in sizes.items():
            matrices[f"{leaf}_proj"] = make(f"{name}.{leaf}", shape.number, rows, columns, gain=size)
            if shape.is_gpt_oss:
                bias = torch.empty(shape.number, rows, dtype=torch.bfloat16, device=DEVICE)
                biases[f"{leaf}_proj"] = bias.normal_(
                    std=size * _BIAS_SIZE, generator=seeded(f"{name}.{leaf}.bias")
                )
        return cls(shape, matrices, biases)

    def stored(self, backend: Backend) -> Tensors:
        """An expert at a time."""
        for expert in range(self.shape.number):
            for leaf, matrix in self.matrices.items():
                for name, tensor in matrix[expert].stored(backend):
                    yield f"{expert}.{leaf}.{name}", tensor
                if self.biases:
                    yield f"{expert}.{leaf}.bias", self.biases[leaf][expert]
