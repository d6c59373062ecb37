"""One MoE layer, from bfloat16 hidden states and router logits to the summed output."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Gemma4TextConfig
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
from vllm.model_executor.layers.quantization.mxfp4 import GptOssMxfp4Config
from vllm.model_executor.models.gemma4 import Gemma4Router
from vllm.model_executor.models.gpt_oss import GptOssRoutedExperts

from . import reference
from .layers import LayerBenchmark
from .plan import Job
from .shapes import MOE_COPIES, MOE_SUITES, ROUTINGS, Experts
from .timing import CALLS, DEVICE, Case, worst_row_error
from .vllm_setup import kernels_of
from .weights import ExpertWeights, Tensors, routing_bias


def make_inputs(shape: Experts, tokens: int, skew: float) -> tuple[Tensor, Tensor]:
    """Hidden states, and logits [CALLS, tokens, experts] that are the same for every back end."""
    torch.manual_seed(tokens)
    popularity = skew * torch.randn(shape.number, device=DEVICE)
    draws = [torch.randn(tokens, shape.number, device=DEVICE) + popularity for _ in range(CALLS)]
    x = torch.randn(tokens, shape.hidden, device=DEVICE, dtype=torch.bfloat16)
    if shape.router.biased:
        return x, _without_ties(torch.stack(draws), shape)
    logits = torch.stack(draws).bfloat16()
    # bfloat16 logits often tie for the last place. Lowering the losers leaves one right answer.
    losers = logits.sort(dim=-1, descending=True, stable=True).indices[..., shape.top_k :]
    return x, logits.scatter(-1, losers, logits.gather(-1, losers) - 0.125)


def _without_ties(logits: Tensor, shape: Experts) -> Tensor:
    """A token whose choice a slight change can tip gets the logits of another, whose choice holds."""

    def choice(values: Tensor) -> Tensor:
        return reference.route(values, shape)[1].sort().values

    rows, chosen = logits.flatten(0, 1), choice(logits.flatten(0, 1))
    holds = torch.stack(
        [(choice(rows + 1e-4 * torch.randn_like(rows)) == chosen).all(-1) for _ in range(12)]
    ).all(0)
    return rows.where(holds[:, None], rows[holds][0]).view_as(logits)


def _router_fields(size: Experts) -> dict[str, Any]:
    """As the model's class in vLLM gives them."""
    router = size.router
    if router.gemma:
        config = Gemma4TextConfig(hidden_size=size.hidden, num_experts=size.number)
        return {"custom_routing_function": Gemma4Router(config).routing_function}
    if not router.biased:
        return {}
    fields: dict[str, Any] = dict(scoring_func=router.scoring, routed_scaling_factor=router.scale)
    fields |= dict(e_score_correction_bias=routing_bias(size), router_logits_dtype=torch.float32)
    if router.groups:
        fields |= dict(use_grouped_topk=True, num_expert_group=router.groups[0], topk_group=router.groups[1])
    return fields


def _load_as_gpt_oss(experts: Any, tensors: Tensors) -> None:
    """vLLM's method for that model takes gate and up together, under names of its own."""
    for key, tensor in tensors:
        expert, projection, leaf = key.split(".")
        matrix = "w2" if projection == "down_proj" else "w13"
        name = f"{matrix}_{leaf}"
        experts.weight_loader(getattr(experts, name), tensor, name, f"gpt_oss_{matrix}", int(expert))


class Benchmark(LayerBenchmark):
    def __init__(self, job: Job) -> None:
        self.sizes = MOE_SUITES[job.suite]
        rows = {tokens * self.sizes[shape].top_k for shape in job.shapes for tokens in job.tokens}
        super().__init__(job, experts=True, gemm_rows=rows)

    def cases(self, shape: str, checked: bool) -> list[Case]:
        size = self.sizes[shape]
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
        )
        answers = expected.bfloat16().split([tokens for _, tokens in points])
        cases = []
        for (routing, tokens), (x, logits), answer in zip(points, inputs, answers, strict=True):
            active = sum(len(call.unique()) for call in reference.route(logits, size)[1]) / CALLS
            row = {
                "shape": shape,
                "routing": routing,
                "tokens": tokens,
                "form": size.form,
                "kernel": kernels_of(layers[0]),
                "weights": round(active * size.weights_each),
                "operations": 2 * tokens * size.top_k * size.weights_each,
            }
            calls = partial(self._calls, layers, x, logits)
            cases.append(Case(row, calls, partial(worst_row_error, expected=answer)))
        return cases

    def _layer(self, shape: str) -> nn.Module:
        size = self.sizes[shape]
        stock_gpt_oss = size.is_gpt_oss and self.backend.kernel is not None
        fields: dict[str, Any] = dict(quant_config=self.config.quant_config, activation=size.activation)
        fields |= {"has_bias": True} if size.is_gpt_oss else {"swiglu_limit": size.limit}
        if size.group != self.backend.group and self.backend.weight_bits == 4 and size.form == "int4":
            declared = replace(self.backend, group=size.group).model_fields(True)["quantization_config"]
            fields["quant_config"] = fields["quant_config"].from_config(declared)
        if stock_gpt_oss:
            fields |= dict(quant_config=GptOssMxfp4Config(), routed_experts_cls=GptOssRoutedExperts)
        if not size.gated:
            fields["ckpt_names"] = "up_proj", "down_proj", None

        def create(name: str) -> Any:
            sizes = size.number, size.top_k, size.hidden, size.intermediate
            more = fields | _router_fields(size)
            return FusedMoEFactory(*sizes, params_dtype=torch.bfloat16, prefix=f"{name}.experts", **more)

        def load(layer: Any) -> Any:
            tensors = ExpertWeights.generate(shape, size).stored(self.backend)
            if stock_gpt_oss:
                _load_as_gpt_oss(layer.routed_experts, tensors)
            else:
                list(layer.load_weights(tensors))
            return layer.routed_experts

        return self.build(create, load)

    def _calls(self, layers: list[nn.Module], x: Tensor, logits: Tensor) -> Tensor:
        with set_forward_context(None, self.config, num_tokens=len(x)):
            for call, routing in enumerate(logits):
                out: Tensor = layers[call % len(layers)](hidden_states=x, router_logits=routing)
        return out[:, : x.shape[1]]  # some back ends pad it
