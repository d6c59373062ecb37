"""What the quantizer needs of a model's structure. It goes by these checks, and not by a list of models."""

from typing import Any, NoReturn

import torch
from torch import Tensor, nn

_TOLERANCE = 0.05  # of the experts' output, beside the rounding of the layer's


def unfit(kind: str, why: str) -> NoReturn:
    raise ValueError(f"the quantizer cannot take {kind!r} models: {why}. Try rounding on load.")


def check_body(kind: str, body: Any) -> None:
    if not isinstance(getattr(body, "layers", None), nn.ModuleList):
        unfit(kind, "their decoder has no `layers`")
    # These reach a layer beside the hidden states, and depend on the tokens.
    if getattr(body.config, "num_kv_shared_layers", 0) or getattr(body, "hidden_size_per_layer_input", 0):
        unfit(kind, "their layers share keys and values, or have embeddings of their own")
    for layer in body.layers:
        stored = layer.state_dict()
        for name in (name for name, _ in layer.named_buffers() if name not in stored):
            unfit(kind, f"a layer computes {name} as it is built")
        for name, module in layer.named_modules():
            if name.endswith("experts") and "shared" not in name and not _is_plain_stack(module):
                unfit(kind, f"{name} is not two stacks of experts without biases")


def _is_plain_stack(experts: Any) -> bool:
    shapes = {name: tuple(parameter.shape) for name, parameter in experts.named_parameters()}
    if len(down := shapes.pop("down_proj", ())) != 3 or not hasattr(experts, "act_fn"):
        return False
    count, hidden, width = down
    return shapes in ({"gate_up_proj": (count, 2 * width, hidden)}, {"up_proj": (count, width, hidden)})


def first_stack(experts: Any) -> str:
    """The parameter that reads the experts' input."""
    return "gate_up_proj" if hasattr(experts, "gate_up_proj") else "up_proj"


def activate(experts: Any, products: Tensor) -> Tensor:
    """The intermediate, from the first stack's output."""
    if first_stack(experts) == "up_proj":
        return experts.act_fn(products)
    gate, up = products.chunk(2, -1)
    return experts.act_fn(gate) * up


def embedding_scale(kind: str, embedding: nn.Module) -> float:
    if type(embedding) is nn.Embedding:
        return 1.0
    return getattr(embedding, "scalar_embed_scale", None) or unfit(
        kind, "their embedding is more than a table"
    )


def experts_add_up(experts: Any, calls: tuple[Tensor, ...], without: Tensor, whole: Tensor) -> bool:
    """Whether [T, hidden] `whole` is that `without` the experts, plus their output as we compute it."""
    x, ids, gains = calls
    if x.shape != whole.shape:
        return False
    added, first = torch.zeros_like(whole, dtype=torch.float32), experts.get_parameter(first_stack(experts))
    for expert in ids.unique().tolist():
        tokens, choices = (ids == expert).nonzero(as_tuple=True)
        middle = activate(experts, x[tokens] @ first[expert].T)
        added[tokens] += middle @ experts.down_proj[expert].T * gains[tokens, choices, None]
    whole, step = whole.float(), torch.finfo(whole.dtype).eps
    allowed = _TOLERANCE * added.norm(dim=1) + 2 * step * whole.norm(dim=1)
    return not ((without + added - whole).norm(dim=1) > allowed).any()
