"""The card's two ceilings, measured in the same run as the layers that are held against them."""

from collections.abc import Callable, Iterator
from functools import partial

import torch

from .plan import Job, Row
from .timing import DEVICE, ON_GPU, microseconds

_COPY_BYTES, _SIDE = (2**31, 8192) if ON_GPU else (2**24, 128)


class Benchmark:
    def __init__(self, job: Job) -> None:
        self.products: dict[str, Callable[[], object]] = {}

    def warm(self) -> None:
        a, b = torch.randn(2, _SIDE, _SIDE, device=DEVICE) * 32
        ints = [side.clamp(-127, 127).to(torch.int8) for side in (a, b)]
        self.products["int8"] = partial(torch._int_mm, ints[0], ints[1].T)
        if ON_GPU and torch.cuda.get_device_capability() >= (8, 9):
            a, b, one = a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn), a.new_ones(())
            self.products["fp8"] = partial(
                torch._scaled_mm, a, b.T, one, one, out_dtype=torch.bfloat16, use_fast_accum=True
            )
        for product in self.products.values():
            product()

    def prepare(self) -> None:
        self.source = torch.empty(_COPY_BYTES // 4, device=DEVICE).normal_()
        self.target = self.source.clone()

    def measure(self) -> Iterator[Row]:
        copy = microseconds(lambda: self.target.copy_(self.source))
        yield {"gb_per_s": round(2 * _COPY_BYTES / copy / 1e3, 1)}
        tops = {name: round(2 * _SIDE**3 / microseconds(run) / 1e6, 4) for name, run in self.products.items()}
        yield {"tops": max(tops.values()), "tops_by_type": tops}
