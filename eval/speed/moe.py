"""One MoE layer, from bfloat16 hidden states and router logits to the summed output."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory

from . import reference
from .layers import LayerBenchmark
from .plan import MOE_COPIES, MOE_SHAPES, ROUTINGS, Experts, Job
from .timing import CALLS, DEVICE, Case, worst_row_error
from .vllm_setup import kernels_of
from .weights import ExpertWeights


def make_inputs(shape: Experts, tokens: int, skew: float) -> tuple[Tensor, Tensor]:
    """Hidden states, and logits [CALLS, tokens, experts] that are the same for every back end."""
    torch.manual_seed(tokens)
    popularity = skew * torch.randn(shape.number, device=DEVICE)
    draws = [torch.randn(tokens, shape.number, device=DEVICE) + popularity for _ in range(CALLS)]
    x = torch.randn(tokens, shape.hidden, device=DEVICE, dtype=torch.bfloat16)
    logits = torch.stack(draws).bfloat16()
    # bfloat16 logits often tie for the last place. Lowering the losers leaves one right answer.
    losers = logits.sort(dim=-1, descending=True, stable=True).indices[..., shape.top_k :]
    return x, logits.scatter(-1, losers, logits.gather(-1, losers) - 0.125)


class Benchmark(LayerBenchmark):
    def __init__(self, job: Job) -> None:
        rows = {tokens * MOE_SHAPES[shape].top_k for shape in job.shapes for tokens in job.tokens}
        super().__init__(job, experts=True, gemm_rows=rows)

    def cases(self, shape: str, checked: bool) -> list[Case]:
        size = MOE_SHAPES[shape]
        layers = [self._layer(shape) for _ in range(MOE_COPIES if checked else 1)]
        if not checked:
            inputs = [make_inputs(size, tokens, 0) for tokens in self.job.tokens]
            return [Case({}, partial(self._calls, layers, x, logits[:1]), None) for x, logits in inputs]

        points = [(routing, tokens) for routing in ROUTINGS for tokens in self.job.tokens]
        inputs = [make_inputs(size, tokens, ROUTINGS[routing]) for routing, tokens in points]
        expected = reference.experts(
            torch.cat([x for x, _ in inputs]),
            torch.cat([logits[-1] for _, logits in inputs]),
            ExpertWeights.generate(shape, size),
            size.top_k,
        )
        answers = expected.bfloat16().split([tokens for _, tokens in points])
        cases = []
        for (routing, tokens), (x, logits), answer in zip(points, inputs, answers, strict=True):
            active = sum(len(call.unique()) for call in logits.topk(size.top_k).indices) / CALLS
            row = {
                "shape": shape,
                "routing": routing,
                "tokens": tokens,
                "kernel": kernels_of(layers[0]),
                "weights": round(active * size.weights_each),
                "operations": 2 * tokens * size.top_k * size.weights_each,
            }
            calls = partial(self._calls, layers, x, logits)
            cases.append(Case(row, calls, partial(worst_row_error, expected=answer)))
        return cases

    def _layer(self, shape: str) -> nn.Module:
        size = MOE_SHAPES[shape]

        def create(name: str) -> Any:
            return FusedMoEFactory(
                *(size.number, size.top_k, size.hidden, size.intermediate),
                params_dtype=torch.bfloat16,
                quant_config=self.config.quant_config,
                prefix=f"{name}.experts",
            )

        def load(layer: Any) -> Any:
            list(layer.load_weights(ExpertWeights.generate(shape, size).stored(self.backend)))
            return layer.routed_experts

        return self.build(create, load)

    def _calls(self, layers: list[nn.Module], x: Tensor, logits: Tensor) -> Tensor:
        with set_forward_context(None, self.config, num_tokens=len(x)):
            for call, routing in enumerate(logits):
                out: Tensor = layers[call % len(layers)](hidden_states=x, router_logits=routing)
        return out
