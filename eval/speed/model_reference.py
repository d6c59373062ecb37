"""A generated model's log-probabilities in float32. It holds one layer's weights at a time."""

import torch
import torch.nn.functional as F
from torch import Tensor

from . import model as generated
from . import reference
from .model import Layer
from .model_config import ROPE_THETA
from .shapes import GPT_OSS, LINEAR_HEAD_SIZE, QWEN3, QWEN3_5, Model
from .timing import DEVICE
from .weights import Matrix


def logprobs(model: Model, sequences: list[list[int]]) -> Tensor:
    """For each token but the first, of sequences that are equally long."""
    ids = torch.tensor(sequences, device=DEVICE)
    x = generated.embedding(model)[ids[:, :-1]].float()
    for number in range(model.layers):
        x = _decoder_layer(model, number, x)
    parts = generated.head(model).split(2**14)
    logits = torch.cat([reference.rms_norm(x) @ part.float().T for part in parts], -1)
    return logits.log_softmax(-1).gather(-1, ids[:, 1:, None])[..., 0]


def _decoder_layer(model: Model, number: int, x: Tensor) -> Tensor:
    layer, mix = generated.layer(model, number), _linear_attention if model.is_linear(number) else _attention
    x = x + torch.stack([mix(model, number, layer, sequence) for sequence in reference.rms_norm(x)])
    return x + _mlp(model, layer, reference.rms_norm(x).flatten(0, 1)).view_as(x)


def _linear(layer: Layer, name: str, x: Tensor) -> Tensor:
    weight = layer.projections[name] if name in layer.projections else layer.small[f"{name}.weight"]
    floats = weight.floats() if isinstance(weight, Matrix) else weight.float()
    return x @ floats.T + layer.small.get(f"{name}.bias", 0)


def _attention(model: Model, number: int, layer: Layer, x: Tensor) -> Tensor:
    q, k, v = (
        _linear(layer, f"self_attn.{leaf}_proj", x).unflatten(-1, (heads, -1))
        for leaf, heads in zip("qkv", (model.heads, model.kv_heads, model.kv_heads), strict=True)
    )
    q, gate = q[..., : model.head_size], q[..., model.head_size :]
    if model.family in (QWEN3, QWEN3_5):
        gain = layer.small["self_attn.q_norm.weight"] + (model.family == QWEN3_5)
        q, k = reference.rms_norm(q) * gain, reference.rms_norm(k)
    q, k = (reference.rotate(part, ROPE_THETA, model.rotary) for part in (q, k))
    gpt_oss = model.family == GPT_OSS
    heads = reference.attention(q, k, v, gpt_oss, model.prompt if gpt_oss and number % 2 == 0 else None)
    if model.family == QWEN3_5:
        heads = heads * gate.sigmoid()
    return _linear(layer, "self_attn.o_proj", heads.flatten(1))


def _linear_attention(model: Model, number: int, layer: Layer, x: Tensor) -> Tensor:
    assert model.linear_heads
    qkv, z, b, a = (_linear(layer, f"linear_attn.in_proj_{leaf}", x) for leaf in ("qkv", "z", "b", "a"))
    qkv = F.silu(reference.causal_convolution(qkv, layer.small["linear_attn.conv1d.weight"]))
    keys, values = model.linear_heads
    q, k, v = qkv.unflatten(-1, (-1, LINEAR_HEAD_SIZE)).split([keys, keys, values], 1)
    rate = layer.small["linear_attn.A_log"].exp() * F.softplus(a + layer.small["linear_attn.dt_bias"])
    heads = reference.gated_delta_rule(q, k, v, (-rate).exp(), b.sigmoid())
    return _linear(layer, "linear_attn.out_proj", reference.rms_norm(heads).flatten(1) * F.silu(z))


def _mlp(model: Model, layer: Layer, x: Tensor) -> Tensor:
    routed = reference.experts(x, _linear(layer, model.router_name, x), layer.experts)
    if not model.shared:
        return routed
    gate, up = (_linear(layer, f"{model.shared_name}.{leaf}_proj", x) for leaf in ("gate", "up"))
    shared = _linear(layer, f"{model.shared_name}.down_proj", F.silu(gate) * up)
    if model.family == QWEN3_5:
        shared = shared * _linear(layer, "mlp.shared_expert_gate", x).sigmoid()
    return routed + shared
