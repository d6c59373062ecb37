"""A model's generated weights, and the checkpoint that each back end gets of them.

Embeddings have variance 1, and all the layers together add about as much. So a token's hidden state stays its
own, random routers spread tokens over the experts, and a wrong layer still shows in the output.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .backends import Backend
from .model_config import CONVOLUTION_WIDTH
from .shapes import GLM, GPT_OSS, LINEAR_HEAD_SIZE, QWEN3, QWEN3_5, Model
from .timing import DEVICE
from .weights import ExpertWeights, Matrix, Tensors, as_fp8, routing_bias, seeded


class Gains(NamedTuple):
    """All but the router's are shared out among the layers."""

    router: float
    attention: float
    experts: float
    shared: float = 0.0


# Activations, gates and averages shrink each part's output, by a factor that differs between families.
# A sigmoid gives the last expert that it chooses a full share, so a choice that rounding tips costs more.
_GAINS = {
    QWEN3: Gains(2.0, 1.5, 3.0),
    QWEN3_5: Gains(2.0, 1.0, 3.0, 2.0),
    GLM: Gains(1.0, 1.5, 2.5, 1.0),
    GPT_OSS: Gains(2.0, 0.5, 2.0),
}
_SHARPNESS = 2.0  # of attention's scores. With flat ones, all tokens would get the same small output
_BIAS_SIZE = 0.1


class Layer(NamedTuple):
    projections: dict[str, Tensor | Matrix]  # by module
    small: dict[str, Tensor]  # by full name. Every checkpoint keeps these in floats
    experts: ExpertWeights


def _normal(name: str, *shape: int, size: float) -> Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device=DEVICE).normal_(std=size, generator=seeded(name))


def _matrix(name: str, rows: int, columns: int, gain: float = 1.0) -> Tensor:
    return _normal(name, rows, columns, size=gain / columns**0.5)


def _norm(model: Model, size: int, gain: float = 1.0) -> Tensor:
    """Qwen3.5's multiply by one more than their weight."""
    return torch.full((size,), gain - (model.family == QWEN3_5), device=DEVICE)


def embedding(model: Model) -> Tensor:
    return _normal("embedding", model.vocabulary, model.experts.hidden, size=1.0)


def head(model: Model) -> Tensor:
    return _matrix("head", model.vocabulary, model.experts.hidden)


def layer(model: Model, number: int) -> Layer:
    gains, share = _GAINS[model.family], model.layers**-0.5
    by_leaf = dict.fromkeys(("o_proj", "out_proj"), gains.attention * share)
    by_leaf |= {"down_proj": gains.shared * share, "q_proj": _SHARPNESS if model.family == GLM else 1.0}
    generate: Callable[..., Tensor | Matrix] = Matrix.generate if model.int4_attention else _matrix
    projections = {
        name: generate(f"{number}.{name}", *sizes, gain=by_leaf.get(name.rpartition(".")[2], 1.0))
        for name, sizes in model.projections(number).items()
    }
    experts = ExpertWeights.generate(str(number), model.experts, gains.experts * share)
    return Layer(projections, dict(_small_tensors(model, number)), experts)


def _small_tensors(model: Model, number: int) -> Tensors:
    size, sizes, router = model.experts, model.projections(number), model.router_name
    for name in "input_layernorm", "post_attention_layernorm":
        yield f"{name}.weight", _norm(model, size.hidden)
    yield (
        f"{router}.weight",
        _matrix(f"{number}.{router}", size.number, size.hidden, _GAINS[model.family].router),
    )
    if model.family == QWEN3_5:
        yield "mlp.shared_expert_gate.weight", _matrix(f"{number}.shared_expert_gate", 1, size.hidden)
    if model.is_linear(number):
        yield from ((f"linear_attn.{name}", tensor) for name, tensor in _of_linear_attention(model, number))
    elif model.family == GLM:
        yield f"{router}.e_score_correction_bias", routing_bias(size)
        for name in "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj":
            yield f"{name}.bias", _normal(f"{number}.{name}.bias", sizes[name][0], size=_BIAS_SIZE)
    elif model.family == GPT_OSS:
        lengths = {f"{name}.bias": rows for name, (rows, _) in sizes.items()}
        for name, length in (
            lengths | {f"{router}.bias": size.number, "self_attn.sinks": model.heads}
        ).items():
            yield name, torch.zeros(length, dtype=torch.bfloat16, device=DEVICE)
    else:
        yield "self_attn.q_norm.weight", _norm(model, model.head_size, _SHARPNESS)
        yield "self_attn.k_norm.weight", _norm(model, model.head_size)


def _of_linear_attention(model: Model, number: int) -> Tensors:
    sizes = model.projections(number)
    channels, heads = (
        sizes["linear_attn.in_proj_qkv"][0],
        sizes["linear_attn.in_proj_z"][0] // LINEAR_HEAD_SIZE,
    )
    taps = _normal(f"{number}.conv1d", channels, 1, CONVOLUTION_WIDTH, size=CONVOLUTION_WIDTH**-0.5)
    yield "conv1d.weight", taps
    for name in "in_proj_b", "in_proj_a":
        yield f"{name}.weight", _matrix(f"{number}.{name}", heads, model.experts.hidden)
    yield "A_log", torch.linspace(-4, -1, heads, device=DEVICE)  # heads remember about 3 to 60 tokens
    yield "dt_bias", torch.zeros(heads, device=DEVICE)
    yield "norm.weight", torch.ones(LINEAR_HEAD_SIZE, device=DEVICE)


def _stored(model: Model, weights: Layer, backend: Backend) -> Tensors:
    yield from weights.small.items()
    for name, weight in weights.projections.items():
        if isinstance(weight, Matrix):
            tensors = weight.stored(backend)
        else:
            tensors = as_fp8(weight.float()) if backend.fp8_attention else iter([("weight", weight)])
        yield from ((f"{name}.{leaf}", tensor) for leaf, tensor in tensors)
    if model.family != GPT_OSS:
        yield from ((f"mlp.experts.{name}", tensor) for name, tensor in weights.experts.stored(backend))
        return
    for leaf, matrix in weights.experts.matrices.items():
        yield f"mlp.experts.{leaf}_blocks", matrix.codes.unflatten(-1, (-1, 16))
        yield f"mlp.experts.{leaf}_scales", matrix.scales.view(torch.uint8)
        yield f"mlp.experts.{leaf}_bias", weights.experts.biases[leaf]


def checkpoint(model: Model, backend: Backend) -> Tensors:
    yield "model.embed_tokens.weight", embedding(model)
    for number in range(model.layers):
        for name, tensor in _stored(model, layer(model, number), backend):
            yield f"model.layers.{number}.{name}", tensor
    yield "model.norm.weight", _norm(model, model.experts.hidden)
    yield "lm_head.weight", head(model)
