"""Sends a `Product` to the kernel that its tile belongs to."""

from types import ModuleType

from .hopper import gemm as hopper
from .plans import Plan
from .portable import gemm as portable
from .product import Product
from .tiles import HopperTile, Tile

_loaded: set[tuple[object, ...]] = set()


def _backend(tile: Tile) -> ModuleType:
    return hopper if isinstance(tile, HopperTile) else portable


def multiply(product: Product, plan: Plan, index: int) -> None:
    """Run the product on the plan's tile number `index`.

    A layer's first product also loads the tiles of its other batch sizes, so none compiles while serving.
    """
    tile, form = plan.tiles[index], product.weight.format
    if not 0 < product.tile_rows <= tile.tokens or product.tile_rows % 16 or not tile.fits(form):
        raise ValueError(f"{tile} cannot take {product.tile_rows} rows at a time of {form}")
    key = (id(plan.others), index, product.model_dtype, product.bias is None, product.out_scales is None)
    if plan.others and key not in _loaded:
        _backend(tile).load(product, plan.others[index])
        _loaded.add(key)
    _backend(tile).run(product, tile)
