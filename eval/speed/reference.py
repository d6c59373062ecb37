"""What the layers compute, in float32. It shares no code with the plugin or with vLLM."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .shapes import LINEAR_HEAD_SIZE, Experts
from .weights import ExpertWeights, routing_bias

EPSILON = 1e-6


def rms_norm(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + EPSILON)


def _expert(x: Tensor, weights: ExpertWeights, number: int) -> Tensor:
    def linear(rows: Tensor, leaf: str) -> Tensor:
        bias = weights.biases[leaf][number].float() if weights.biases else None
        return F.linear(rows, weights.matrices[leaf][number].floats(), bias)

    shape = weights.shape
    if not shape.gated:
        return linear(linear(x, "up_proj").relu_().square_(), "down_proj")
    if shape.is_gpt_oss:
        gate, up = linear(x, "gate_up_proj").unflatten(-1, (-1, 2)).unbind(-1)
    else:
        gate, up = linear(x, "gate_proj"), linear(x, "up_proj")
    if shape.limit:
        gate, up = gate.clamp(max=shape.limit), up.clamp(-shape.limit, shape.limit)
    if shape.is_gpt_oss:
        return linear(gate * (1.702 * gate).sigmoid() * (up + 1), "down_proj")
    gate = F.gelu(gate, approximate="tanh") if shape.activation == "gelu_tanh" else F.silu(gate)
    return linear(gate.mul_(up), "down_proj")


def route(logits: Tensor, shape: Experts) -> tuple[Tensor, Tensor]:
    """The weights and the numbers of the experts that each token gets."""
    router, logits = shape.router, logits.float()
    if not router.biased:
        best, chosen = logits.topk(shape.top_k)
        return best.softmax(-1), chosen
    scores = logits.sigmoid() if router.scoring == "sigmoid" else F.softplus(logits).sqrt()
    ranks = scores + routing_bias(shape)
    if router.groups:  # a group counts by its two best
        grouped = ranks.unflatten(-1, (router.groups[0], -1))
        kept = grouped.topk(2).values.sum(-1).topk(router.groups[1]).indices
        closed = torch.full_like(grouped[..., 0], -torch.inf).scatter(-1, kept, 0)
        ranks = (grouped + closed[..., None]).flatten(-2)
    chosen = ranks.topk(shape.top_k).indices
    return router.scale * F.normalize(scores.gather(-1, chosen), p=1, dim=-1), chosen


def experts(x: Tensor, logits: Tensor, weights: ExpertWeights) -> Tensor:
    top_k = weights.shape.top_k
    shares, chosen = route(logits, weights.shape)
    out = torch.zeros_like(x, dtype=torch.float32)
    ids, counts = chosen.unique(return_counts=True)
    for expert, places in zip(ids.tolist(), chosen.flatten().argsort().split(counts.tolist()), strict=True):
        tokens = places // top_k
        out.index_add_(
            0, tokens, _expert(x[tokens].float(), weights, expert) * shares.flatten()[places, None]
        )
    return out


def rotate(x: Tensor, theta: float, share: float) -> Tensor:
    """RoPE on the first `share` of each head of [tokens, heads, size]."""
    size = int(x.shape[-1] * share)
    rates = theta ** (-torch.arange(0, size, 2, device=x.device) / size)
    angles = torch.arange(len(x), device=x.device)[:, None, None] * rates
    a, b = x[..., :size].chunk(2, -1)
    turned = a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()
    return torch.cat((*turned, x[..., size:]), -1)


def attention(q: Tensor, k: Tensor, v: Tensor, sinks: bool = False, window: int | None = None) -> Tensor:
    """Causal attention for one sequence, of [tokens, heads, size]. Sinks have logits of 0."""
    positions = torch.arange(len(q), device=q.device)
    q, k, v = (part.repeat_interleave(q.shape[1] // part.shape[1], 1).transpose(0, 1) for part in (q, k, v))
    back = positions[:, None] - positions
    hidden = (back < 0) | (back >= (window or len(positions)))
    scores = (q @ k.mT / q.shape[-1] ** 0.5).masked_fill(hidden, -torch.inf)
    shares = F.pad(scores, (0, sinks)).softmax(-1)[..., : len(positions)]
    return (shares @ v).transpose(0, 1)


def causal_convolution(x: Tensor, taps: Tensor) -> Tensor:
    """Of [tokens, channels] with [channels, 1, width], each channel by itself."""
    width = taps.shape[-1]
    return (F.pad(x, (0, 0, width - 1, 0)).unfold(0, width, 1) * taps[:, 0]).sum(-1)


def gated_delta_rule(q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor) -> Tensor:
    """Linear attention for one sequence, of [tokens, heads, size], with gates of [tokens, heads].

    A head's state maps keys to values. Each token decays it, and moves its key's value toward its own.
    """
    q, k = (F.normalize(part, dim=-1).repeat_interleave(v.shape[1] // part.shape[1], 1) for part in (q, k))
    state, outputs = v.new_zeros(v.shape[1], LINEAR_HEAD_SIZE, LINEAR_HEAD_SIZE), []
    for query, key, value, kept, step in zip(*(t[:, :, None] for t in (q, k, v, decay, beta)), strict=True):
        state = state * kept[..., None]
        state = state + key.mT * (step[..., None] * (value - key @ state))
        outputs.append(query @ state)
    return torch.stack(outputs)[:, :, 0] / LINEAR_HEAD_SIZE**0.5
