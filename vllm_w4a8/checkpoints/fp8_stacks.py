"""FP8 experts that share their tensors: either way round, with gate and up scaled apart or together."""

from collections.abc import Mapping

from torch import Tensor

from ..errors import Mislabelled
from ..kernels.quant_types import PER_TENSOR, GroupShape
from ..kernels.utils import ceil_div
from .formats.scaled import SCALES
from .headers import Header
from .names import DOWN, EXPERT, HALVES

_LIKE_SCALES = (*SCALES, "weight_zero_point")


def has_k_first(stored: Mapping[str, Mapping[str, Header]], module: str) -> bool:
    """Whether it is a stack [E, K, N], as Llama 4's are. One stack may be square, but the pair shows it."""
    if not (expert := EXPERT.fullmatch(module)) or expert["number"]:
        return False
    stacks = ((stored.get(f"{expert['layer']}.{name}", {}) for name in names) for names in (HALVES, DOWN))
    gate_up, down = (next((t["weight"].shape for t in named if "weight" in t), ()) for named in stacks)
    return len(down) == 3 and gate_up[1:] == (down[2], 2 * down[1])


def projections(
    module: str, tensors: Mapping[str, Tensor], group: GroupShape, k_first: bool
) -> list[dict[str, Tensor]]:
    """One expert's tensors as matrices [N, K]: two, if gate and up each have their own scales."""
    found = dict(tensors, weight=tensors["weight"].T if k_first else tensors["weight"])
    found |= {leaf: _rows_first(t, group, k_first) for leaf, t in tensors.items() if leaf in _LIKE_SCALES}
    if (leaf := next((leaf for leaf in SCALES if leaf in found), None)) is None:
        return [found]
    (n, k), grid = found["weight"].shape, found[leaf].shape
    across, rows = ceil_div(k, group.k or k), group.rows or n
    fused = module.rpartition(".")[2] in HALVES and n % 2 == 0
    if fused and grid == (2 * ceil_div(n // 2, rows), across):
        cut = {name: t.tensor_split(2) for name, t in found.items() if name in ("weight", *_LIKE_SCALES)}
        return [found | {name: halves[half] for name, halves in cut.items()} for half in range(2)]
    if grid == (ceil_div(n, rows), across) or (group == PER_TENSOR and grid == (n, 1)):
        return [found]
    declared = f"{rows} x {group.k} weights" if group.k else "matrix" if group == PER_TENSOR else "channel"
    raise Mislabelled(
        f"its scales are in an unknown layout. An expert has {list(tensors[leaf].shape)} for weights "
        f"{list(tensors['weight'].shape)} with the {'inputs' if k_first else 'outputs'} first, and the "
        f"config says one for each {declared}. Export each expert's projections apart, or as floats"
    )


def _rows_first(scales: Tensor, group: GroupShape, k_first: bool) -> Tensor:
    """Blocks lie as the weights do. Beside weights [K, N], channels come as [N], [N, 1] or [1, N]."""
    if scales.ndim < 2:
        return scales.reshape(-1, 1)
    return scales.mT if k_first and (group.k or len(scales) == 1) else scales
