"""Sends a `Product` to the kernel that its tile belongs to."""

from .hopper import gemm as hopper
from .portable import gemm as portable
from .product import Product
from .tiles import HopperTile, Tile


def multiply(product: Product, tile: Tile) -> None:
    if not 0 < product.tile_rows <= tile.tokens or product.tile_rows % 16:
        raise ValueError(f"{tile} cannot take {product.tile_rows} rows at a time")
    if isinstance(tile, HopperTile):
        hopper.run(product, tile)
    else:
        portable.run(product, tile)
