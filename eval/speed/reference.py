"""What the layers compute, in float32. It shares no code with the plugin or with vLLM."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .plan import Experts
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


def attention(
    q: Tensor, k: Tensor, v: Tensor, head_size: int, theta: float, gpt_oss: bool, window: int | None = None
) -> Tensor:
    """Causal attention for one sequence. Qwen3 norms its heads; gpt-oss has sinks, with logits of 0."""
    q, k, v = (part.unflatten(-1, (-1, head_size)).transpose(0, 1) for part in (q, k, v))
    positions = torch.arange(q.shape[1], device=q.device)
    angles = positions[:, None] * theta ** (-torch.arange(0, head_size, 2, device=q.device) / head_size)

    def rotate(x: Tensor) -> Tensor:
        a, b = (x if gpt_oss else rms_norm(x)).chunk(2, -1)
        return torch.cat((a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()), -1)

    k, v = (part.repeat_interleave(len(q) // len(part), 0) for part in (rotate(k), v))
    back = positions[:, None] - positions
    hidden = (back < 0) | (back >= (window or len(positions)))
    scores = (rotate(q) @ k.mT / head_size**0.5).masked_fill(hidden, -torch.inf)
    shares = F.pad(scores, (0, gpt_oss)).softmax(-1)[..., : len(positions)]
    return (shares @ v).transpose(0, 1).flatten(1)
