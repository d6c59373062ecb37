"""Sends a `Gemm` to its weight's back end."""

from .. import backends
from ..tuning import plans
from ..tuning.plans import Plan
from .problem import Gemm

_loaded: set[tuple[object, ...]] = set()


def run(gemm: Gemm, plan: Plan, index: int) -> None:
    """Run the GEMM on the plan's tile number `index`.

    A layer's first call also loads the tiles of its other batch sizes, so none compiles while serving.
    """
    tile, form, device = plan.tiles[index], gemm.weight.format, gemm.x.device
    backend = backends.on_gpu(form)
    if not 0 < gemm.tile_m <= tile.m or gemm.tile_m % 16 or not backend.fits(tile, form):
        raise ValueError(f"{tile} cannot take {gemm.tile_m} rows at a time of {form}")
    variant = gemm.model_dtype, gemm.activation, gemm.bias is None, gemm.out_scales is None
    key = (plan.layer, index, device, variant)
    if plan.layer and key not in _loaded:
        backend.load_gemm(gemm, plans.reachable_tiles(plan.layer, device)[index])
        _loaded.add(key)
    backend.gemm(gemm, tile)
