"""One linear layer, from bfloat16 input to bfloat16 output."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.linear import ColumnParallelLinear

from .layers import LayerBenchmark
from .plan import Job
from .shapes import DENSE_SHAPES
from .timing import CALLS, DEVICE, ON_GPU, Case, worst_row_error
from .vllm_setup import kernels_of
from .weights import Matrix

_MOST_COPIES = 64


def _copies(weights: int) -> int:
    """Enough to fill the L2 cache four times over."""
    cache = torch.cuda.get_device_properties(0).L2_cache_size if ON_GPU else 0
    return min(max(2, math.ceil(4 * cache / (weights / 2))), _MOST_COPIES)


def _calls(layers: list[nn.Module], x: Tensor) -> Tensor:
    for layer in layers[:-1]:
        layer(x)
    out: Tensor = layers[-1](x)
    return out


def _error(x: Tensor, weight: Matrix, output: Tensor) -> float:
    return worst_row_error(output, x.float() @ weight.floats().T)


class Benchmark(LayerBenchmark):
    def __init__(self, job: Job) -> None:
        super().__init__(job, experts=False, gemm_rows=job.tokens)

    def cases(self, shape: str, checked: bool) -> list[Case]:
        outputs, inputs = DENSE_SHAPES[shape]
        weight = Matrix.generate(shape, outputs, inputs)

        def create(name: str) -> Any:
            return ColumnParallelLinear(
                *(inputs, outputs),
                bias=False,
                params_dtype=torch.bfloat16,
                quant_config=self.config.quant_config,
                prefix=f"{name}.up_proj",
                return_bias=False,
            )

        def load(layer: Any) -> Any:
            for name, tensor in weight.stored(self.backend):
                parameter = getattr(layer, name)
                parameter.weight_loader(parameter, tensor)
            return layer

        layers = [self.build(create, load) for _ in range(_copies(outputs * inputs) if checked else 1)]
        kernel = kernels_of(layers[0])
        if self.backend.kernel and self.backend.kernel not in kernel.lower():  # vLLM would only warn
            raise RuntimeError(f"asked for {self.backend.kernel}, vLLM chose {kernel}")
        if self.backend.activations != "bf16" and "a=bfloat16" in kernel:
            raise RuntimeError(f"asked for {self.backend.activations} inputs, vLLM chose {kernel}")
        if checked:
            layers *= math.ceil(CALLS / len(layers))
        cases = []
        for tokens in self.job.tokens:
            torch.manual_seed(tokens)
            x = torch.randn(tokens, inputs, device=DEVICE, dtype=torch.bfloat16)
            row = {
                "shape": shape,
                "tokens": tokens,
                "kernel": kernel,
                "weights": outputs * inputs,
                "operations": 2 * tokens * outputs * inputs,
            }
            cases.append(Case(row, partial(_calls, layers, x), partial(_error, x, weight), len(layers)))
        return cases
