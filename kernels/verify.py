"""Holds a back end's kernels against the reference on the card at hand, with generated weights."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from . import backends, ops, reference
from .moe import MoECall, RouterLogits, Routing, Scoring, pipeline
from .quant_types import INT8, Element, QuantType
from .tuning.plans import Plan, candidates
from .tuning.samples import prepared, random_weight
from .weights import LayerFormats


class Shape(NamedTuple):
    experts: int
    hidden: int
    width: int
    top_k: int


class Finding(NamedTuple):
    kernels: str
    error: float  # of the worst token, relative to the reference
    limit: float

    @classmethod
    def of(cls, kernels: str, actual: Tensor, expected: Tensor, inputs: Element) -> "Finding":
        """A sum's last bit can tip the intermediate's rounding: in FP8, by up to an eighth of a row."""
        errors = (actual.float() - expected).norm(dim=-1) / expected.float().norm(dim=-1)
        return cls(kernels, errors.max().item(), 0.125 if inputs.floating else 0.012)

    @property
    def agrees(self) -> bool:
        return self.error <= self.limit  # which a NaN is not


RAGGED = Shape(experts=8, hidden=1040, width=528, top_k=2)  # every axis ends in a partial tile
_ROUTERS = {"softmax": Scoring(), "grouped sigmoid": Scoring("sigmoid", groups=4, top_groups=2, scale=2.5)}


def formats(shape: Shape, backend: str, weight: QuantType, inputs: Element) -> LayerFormats:
    return tuple(
        ops.weight_format(
            experts=shape.experts,
            n=n,
            k=k,
            weight=weight,
            activation=QuantType(inputs),
            backend=backend,
            gated=gated,
        )
        for n, k, gated in ((2 * shape.width, shape.hidden, True), (shape.hidden, shape.width, False))
    )


class _Layer:
    def __init__(self, layer: LayerFormats, top_k: int, device: torch.device, dtype: torch.dtype) -> None:
        self.formats, self.top_k, self.device, self.dtype = layer, top_k, device, dtype
        pairs = [(random_weight(form, device), form) for form in layer]
        self.weights = [prepared(*pair) for pair in pairs]
        self.references = [prepared(w, replace(form, backend=backends.REFERENCE.name)) for w, form in pairs]

    def router(self, tokens: int, scoring: Scoring) -> RouterLogits:
        logits = torch.randn(tokens + 1, self.formats[0].experts, device=self.device)
        bias = None if scoring == Scoring() else logits[0] / 8
        return RouterLogits(logits[1:], self.top_k, renormalize=True, scoring=scoring, bias=bias)

    def call(self, routing: Routing) -> MoECall:
        x = torch.randn(routing.shape[0], self.formats[0].k, device=self.device).to(self.dtype)
        (gate_up, down), out = self.weights, torch.full_like(x, torch.nan)
        return MoECall(x=x, gate_up=gate_up, down=down, routing=routing, out=out)

    def finding(self, kernels: str, done: MoECall) -> Finding:
        expected = torch.empty_like(done.out)
        reference.moe(replace(done, gate_up=self.references[0], down=self.references[1], out=expected))
        return Finding.of(kernels, done.out, expected, self.formats[0].activation.element)

    def norm_finding(self, plan: Plan) -> Finding:
        """Of the normed values, since the sum itself is not stored."""
        call, results = self.call(reference.top_k(self.router(13, Scoring())).contiguous()), []
        in_plan = partial(pipeline.run, plan=plan)
        for run, (gate_up, down) in (in_plan, self.weights), (reference.moe, self.references):
            norm, (normed, _) = ops.new_norm(call.out, call.x / 16, call.x[0], 1e-6, False)
            run(replace(call, gate_up=gate_up, down=down, norm=norm))
            results.append(normed)
        return Finding.of(
            "the sum with the next norm", results[0], results[1], self.formats[0].activation.element
        )


def findings(layer: LayerFormats, top_k: int, device: torch.device, dtype: torch.dtype) -> Iterator[Finding]:
    """A MoE layer in every tile, with the next norm, and from two routers if the back end takes logits."""
    sample, backend = _Layer(layer, top_k, device, dtype), backends.on_gpu(layer[0])
    experts = layer[0].experts
    plans = [
        Plan(tile.m, (tile, tile), layer) for tile in candidates(layer[0]) if backend.fits(tile, layer[1])
    ]
    for plan in plans:
        tokens = plan.tile_m * experts // top_k - 3  # so that some experts fill a tile, and some need two
        call = sample.call(reference.top_k(sample.router(tokens, Scoring())).contiguous())
        pipeline.run(call, plan)
        yield sample.finding(str(plan.tiles[0]), call)
    yield sample.norm_finding(plans[0])
    if ops.fuses_top_k(layer[0], experts, top_k):
        for name, scoring in _ROUTERS.items():
            for tokens in 1, 3, 20, 40:  # the decode kernels, the sort with top-k, and top-k apart
                ops.moe(call := sample.call(sample.router(tokens, scoring)))
                yield sample.finding(f"{tokens} tokens from a {name} router", call)


def gemv_findings(n: int, k: int, device: torch.device, dtype: torch.dtype) -> Iterator[Finding]:
    """A linear layer with INT8 weights, for each number of tokens that the GEMV takes."""
    values = torch.randint(-127, 128, (n, k), dtype=INT8.dtype, device=device)
    layer = (
        values,
        (torch.rand(n, 1, device=device) + 1) / 3000,
        torch.randn(n, device=device).to(dtype),
        dtype,
    )
    for tokens in range(1, ops.gemv_tokens(device, n, k, 8, dtype) + 1):
        x = torch.randn(tokens, k, device=device).to(dtype)
        q, scale = reference.quantize(x, INT8.dtype)
        actual = ops.gemv(x, None, *layer) if tokens % 3 else ops.gemv(q, scale, *layer)
        yield Finding.of(f"{tokens} tokens", actual, reference.scaled_mm(q, scale, *layer), INT8)


def float_gemv_findings(n: int, k: int, device: torch.device, dtype: torch.dtype) -> Iterator[Finding]:
    """The same for unquantized weights."""
    weight, bias = (torch.randn(shape, device=device).to(dtype) for shape in ((n, k), (n,)))
    for tokens in range(1, ops.gemv_tokens(device, n, k, 16, dtype) + 1):
        x = torch.randn(tokens, k, device=device).to(dtype)
        actual = ops.gemv(x, None, weight, None, bias, dtype)
        yield Finding.of(f"{tokens} tokens", actual, reference.float_mm(x, weight, bias), INT8)
