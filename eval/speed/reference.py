"""What the layers compute, in float32. It shares no code with the plugin or with vLLM."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .weights import ExpertWeights

EPSILON = 1e-6


def rms_norm(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + EPSILON)


def experts(x: Tensor, logits: Tensor, weights: ExpertWeights, top_k: int) -> Tensor:
    best, chosen = logits.float().topk(top_k)
    shares = best.softmax(-1)
    out = torch.zeros_like(x, dtype=torch.float32)
    ids, counts = chosen.unique(return_counts=True)
    for expert, places in zip(ids.tolist(), chosen.flatten().argsort().split(counts.tolist()), strict=True):
        tokens = places // top_k
        rows = x[tokens].float()
        middle = F.silu(rows @ weights.gate[expert].floats().T).mul_(rows @ weights.up[expert].floats().T)
        out.index_add_(0, tokens, middle @ weights.down[expert].floats().T * shares.flatten()[places, None])
    return out


def attention(q: Tensor, k: Tensor, v: Tensor, head_size: int, theta: float) -> Tensor:
    """Qwen3's causal attention for one sequence: normed heads, rotated by their position."""
    q, k, v = (part.unflatten(-1, (-1, head_size)).transpose(0, 1) for part in (q, k, v))
    positions = torch.arange(q.shape[1], device=q.device)
    angles = positions[:, None] * theta ** (-torch.arange(0, head_size, 2, device=q.device) / head_size)

    def rotate(x: Tensor) -> Tensor:
        a, b = rms_norm(x).chunk(2, -1)
        return torch.cat((a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()), -1)

    k, v = (part.repeat_interleave(len(q) // len(part), 0) for part in (rotate(k), v))
    scores = (rotate(q) @ k.mT / head_size**0.5).masked_fill(positions > positions[:, None], -torch.inf)
    return (scores.softmax(-1) @ v).transpose(0, 1).flatten(1)
