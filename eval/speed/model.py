"""A Qwen3-MoE or gpt-oss model with generated weights: its config, tensors and float32 log-probabilities.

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
    size, rope = model.experts, {"rope_type": "default", "rope_theta": _ROPE_THETA}
    family: dict[str, Any] = dict(
        moe_intermediate_size=size.intermediate, num_experts=size.number, norm_topk_prob=True
    )
    if size.is_gpt_oss:  # vLLM's class takes only YaRN, which with a factor of 1 changes nothing
        rope |= dict(
            rope_type="yarn",
            factor=1.0,
            original_max_position_embeddings=2**17,
            beta_fast=32.0,
            beta_slow=1.0,
        )
        family = dict(
            model_type="gpt_oss", intermediate_size=size.intermediate, num_local_experts=size.number
        )
        family |= dict(sliding_window=model.prompt, quantization_config={"quant_method": "mxfp4"})
    return family | {
        "hidden_size": size.hidden,
        "num_experts_per_tok": size.top_k,
        "num_hidden_layers": model.layers,
        "num_attention_heads": model.heads,
        "num_key_value_heads": model.kv_heads,
        "head_dim": model.head_size,
        "vocab_size": model.vocabulary,
        "rms_norm_eps": reference.EPSILON,
        "rope_parameters": rope,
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
    router = "mlp.router" if model.experts.is_gpt_oss else "mlp.gate"
    linears[router] = _matrix(f"{number}.{router}", model.experts.number, hidden, _ROUTER_GAIN)
    # The activation and the router's weights shrink the experts' output to about a third, or a half.
    gain *= 2 if model.experts.is_gpt_oss else 3
    return linears, ExpertWeights.generate(str(number), model.experts, gain)


def _of_gpt_oss(model: Model, linears: dict[str, Any], experts: ExpertWeights) -> Tensors:
    """A layer's other tensors. Only the experts' biases are not zero."""
    yield "self_attn.sinks", torch.zeros(model.heads, dtype=torch.bfloat16, device=DEVICE)
    for name, weight in linears.items():
        yield f"{name}.bias", weight.new_zeros(len(weight))
    for leaf, matrix in experts.matrices.items():
        yield f"mlp.experts.{leaf}_blocks", matrix.codes.unflatten(-1, (-1, 16))
        yield f"mlp.experts.{leaf}_scales", matrix.scales.view(torch.uint8)
        yield f"mlp.experts.{leaf}_bias", experts.biases[leaf]


def checkpoint(model: Model, backend: Backend) -> Tensors:
    ones, head_ones = (torch.ones(size, device=DEVICE) for size in (model.experts.hidden, model.head_size))
    yield "model.embed_tokens.weight", _embedding(model)
    for number in range(model.layers):
        linears, experts = _layer(model, number)
        norms = {"input_layernorm": ones, "post_attention_layernorm": ones}
        if not model.experts.is_gpt_oss:
            norms |= {"self_attn.q_norm": head_ones, "self_attn.k_norm": head_ones}
        for name, weight in (norms | linears).items():
            for leaf, tensor in (
                weight.stored(backend) if isinstance(weight, Matrix) else [("weight", weight)]
            ):
                yield f"model.layers.{number}.{name}.{leaf}", tensor
        if model.experts.is_gpt_oss:
            rest = _of_gpt_oss(model, linears, experts)
        else:
            rest = ((f"mlp.experts.{name}", tensor) for name, tensor in experts.stored(backend))
        yield from ((f"model.layers.{number}.{name}", tensor) for name, tensor in rest)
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
        gpt_oss = model.experts.is_gpt_oss
        window = model.prompt if gpt_oss and number % 2 == 0 else None
        heads = reference.attention(
            normed @ q, normed @ k, normed @ v, model.head_size, _ROPE_THETA, gpt_oss, window
        )
        x = x + heads @ o
        normed = reference.rms_norm(x)
        x = x + reference.experts(normed, normed @ router, experts)
    logits = torch.cat([reference.rms_norm(x) @ part.float().T for part in _head(model).split(2**14)], -1)
    return logits.log_softmax(-1).gather(1, ids[1:, None])[:, 0]
