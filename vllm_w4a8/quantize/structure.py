"""What the quantizer needs of a model's structure. It goes by these checks, and not by a list of models."""

from typing import Any, NoReturn

import torch
from torch import Tensor, nn

_TOLERANCE = 0.05  # of the experts' output, beside the rounding of the layer's


def unfit(kind: str, why: str) -> NoReturn:
    raise ValueError(f"the quantizer cannot take {kind!r} models: {why}. Try rounding on load.")


def check_body(kind: str, body: nn.Module) -> None:
    if not isinstance(getattr(body, "layers", None), nn.ModuleList) or not hasattr(body, "embed_tokens"):
        unfit(kind, "their decoder has no `embed_tokens` and `layers`")
    for layer in body.get_submodule("layers").children():
        stored = layer.state_dict()
        for name in (name for name, _ in layer.named_buffers() if name not in stored):
            unfit(kind, f"a layer computes {name} as it is built")
        for name, module in layer.named_modules():
            if name.endswith("experts") and "shared" not in name and not _is_plain_stack(module):
                unfit(kind, f"{name} is not two stacks of gated experts without biases")


def _is_plain_stack(experts: Any) -> bool:
    shapes = {name: tuple(parameter.shape) for name, parameter in experts.named_parameters()}
    if len(shapes.get("down_proj", ())) != 3 or not hasattr(experts, "act_fn"):
        return False
    count, hidden, width = shapes["down_proj"]
    return shapes == {"gate_up_proj": (count, 2 * width, hidden), "down_proj": (count, hidden, width)}


def embedding_scale(kind: str, embedding: nn.Module) -> float:
    if type(embedding) is nn.Embedding:
        return 1.0
    return getattr(embedding, "scalar_embed_scale", None) or unfit(
        kind, "their embedding is more than a table"
    )


def experts_add_up(experts: Any, calls: tuple[Tensor, ...], without: Tensor, whole: Tensor) -> bool:
    """Whether a layer's output [T, hidden] is that `without` its experts, plus theirs as we compute it."""
    x, ids, gains = calls
    added = torch.zeros_like(whole, dtype=torch.float32)
    for expert in ids.unique().tolist():
        tokens, choices = (ids == expert).nonzero(as_tuple=True)
        gate, up = (x[tokens] @ experts.gate_up_proj[expert].T).chunk(2, -1)
        added[tokens] += (
            (experts.act_fn(gate) * up) @ experts.down_proj[expert].T * gains[tokens, choices, None]
        )
    whole, step = whole.float(), torch.finfo(whole.dtype).eps
    allowed = _TOLERANCE * added.norm(dim=1) + 2 * step * whole.norm(dim=1)
    return not ((without + added - whole).norm(dim=1) > allowed).any()
