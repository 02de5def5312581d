"""Runs a function on one tile of rows at a time, which bounds its temporary memory."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree


def map_tiles(function: Callable[..., PyTree], max_tile_size: int, *arrays: Array) -> PyTree:
    """Return each tile's result, stacked. The last tile is zero-padded, so `function` is traced once."""
    row_count = len(arrays[0])
    tile_size = min(max_tile_size, row_count)

    def split_into_tiles(array: Array) -> Array:
        padded = jnp.pad(array, [(0, -row_count % tile_size)] + [(0, 0)] * (array.ndim - 1))
        return padded.reshape(-1, tile_size, *array.shape[1:])

    return jax.lax.map(lambda tiles: function(*tiles), [*map(split_into_tiles, arrays)])


def map_rows_in_tiles(function: Callable[[Array], PyTree], max_tile_size: int, rows: Array) -> PyTree:
    """Return `function(rows)`, for a `function` that maps each row to one row of each result."""
    results = map_tiles(function, max_tile_size, rows)
    return jax.tree.map(lambda tiles: jax.lax.collapse(tiles, 0, 2)[: len(rows)], results)
