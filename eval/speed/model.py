"""A Qwen3-MoE model with generated weights: its config, its tensors and its float32 log-probabilities.

Embeddings have variance 1, and all the layers together add about as much. So a token's hidden state stays its
own, random routers spread tokens over the experts, and wrong experts still show in the output.
"""

from typing import Any

import torch
from torch import Tensor

from . import reference
from .backends import Backend
from .plan import Model
from .timing import DEVICE
from .weights import ExpertWeights, Matrix, Tensors, seeded

_ROPE_THETA = 1e6
_ROUTER_GAIN = 2.0


def config_fields(model: Model) -> dict[str, Any]:
    return {
        "hidden_size": model.experts.hidden,
        "moe_intermediate_size": model.experts.intermediate,
        "num_experts": model.experts.number,
        "num_experts_per_tok": model.experts.top_k,
        "norm_topk_prob": True,
        "num_hidden_layers": model.layers,
        "num_attention_heads": model.heads,
        "num_key_value_heads": model.kv_heads,
        "head_dim": model.head_size,
        "vocab_size": model.vocabulary,
        "rms_norm_eps": reference.EPSILON,
        "rope_parameters": {"rope_type": "default", "rope_theta": _ROPE_THETA},
        "tie_word_embeddings": False,
    }


def _matrix(name: str, rows: int, columns: int, gain: float = 1.0) -> Tensor:
    weight = torch.empty(rows, columns, dtype=torch.bfloat16, device=DEVICE)
    return weight.normal_(std=gain / columns**0.5, generator=seeded(name))


def _embedding(model: Model) -> Tensor:
    return _matrix("embedding", model.vocabulary, model.experts.hidden, model.experts.hidden**0.5)


def _head(model: Model) -> Tensor:
    return _matrix("head", model.vocabulary, model.experts.hidden)


def _layer(model: Model, number: int) -> tuple[dict[str, Tensor | Matrix], ExpertWeights]:
    hidden, queries, keys = (
        model.experts.hidden,
        model.heads * model.head_size,
        model.kv_heads * model.head_size,
    )
    gain = model.layers**-0.5
    shapes = {
        "self_attn.q_proj": (queries, hidden, 1.0),
        "self_attn.k_proj": (keys, hidden, 1.0),
        "self_attn.v_proj": (keys, hidden, 1.0),
        "self_attn.o_proj": (hidden, queries, gain / 2),
    }
    generate = Matrix.generate if model.int4_attention else _matrix
    linears = {name: generate(f"{number}.{name}", n, k, gain=size) for name, (n, k, size) in shapes.items()}
    linears["mlp.gate"] = _matrix(f"{number}.mlp.gate", model.experts.number, hidden, _ROUTER_GAIN)
    # The activation and the router's weights shrink the experts' output to about a third.
    return linears, ExpertWeights.generate(str(number), model.experts, 3 * gain)


def checkpoint(model: Model, backend: Backend) -> Tensors:
    ones, head_ones = (torch.ones(size, device=DEVICE) for size in (model.experts.hidden, model.head_size))
    yield "model.embed_tokens.weight", _embedding(model)
    for number in range(model.layers):
        linears, experts = _layer(model, number)
        norms = {"input_layernorm": ones, "post_attention_layernorm": ones}
        norms |= {"self_attn.q_norm": head_ones, "self_attn.k_norm": head_ones}
        for name, weight in (norms | linears).items():
            for leaf, tensor in (
                weight.stored(backend) if isinstance(weight, Matrix) else [("weight", weight)]
            ):
                yield f"model.layers.{number}.{name}.{leaf}", tensor
        for name, tensor in experts.stored(backend):
            yield f"model.layers.{number}.mlp.experts.{name}", tensor
    yield "model.norm.weight", ones
    yield "lm_head.weight", _head(model)


def logprobs(model: Model, tokens: list[int]) -> Tensor:
    """The log-probability of each token but the first."""
    ids = torch.tensor(tokens, device=DEVICE)
    x = _embedding(model)[ids[:-1]].float()
    for number in range(model.layers):
        linears, experts = _layer(model, number)
        q, k, v, o, router = (
            (w.floats() if isinstance(w, Matrix) else w.float()).T for w in linears.values()
        )
        normed = reference.rms_norm(x)
        x = x + reference.attention(normed @ q, normed @ k, normed @ v, model.head_size, _ROPE_THETA) @ o
        normed = reference.rms_norm(x)
        x = x + reference.experts(normed, normed @ router, experts, model.experts.top_k)
    logits = torch.cat([reference.rms_norm(x) @ part.float().T for part in _head(model).split(2**14)], -1)
    return logits.log_softmax(-1).gather(1, ids[1:, None])[:, 0]
