"""The kernels with one program per token: decoding, and the sampled dot product.

Programs are ordered by column tile, so that the tile of every row stays in the L2 cache while all tokens
read it.
"""

import functools

import jax
import jax.numpy as jnp
from jax import pallas as pl
from jaxtyping import Array, Float, Int, Shaped

from sae_jax.sae.kernels.base import Codes, EntryMask, Indices, LatentRows, TokenVectors, Values
from sae_jax.sae.kernels.fused_gpu.launch import THREAD_COUNT, Program, Ref, get_vector_size, launch_kernel

DECODE_TILE, DECODE_BLOCK = 512, 8
DOT_TILE, DOT_BLOCK = 2048, 4
"""The most columns per program, and the rows that it loads at once."""


def decode_sparse(codes: Codes, rows: LatentRows) -> TokenVectors:
    token_count, width = len(codes.values), rows.shape[1]
    tile_width = _get_tile_width(width, DECODE_TILE)
    indices, block_counts = _skip_entries(codes.indices, codes.values != 0, DECODE_BLOCK)
    return launch_kernel(
        functools.partial(_decode_kernel, tile_width=tile_width),
        width // tile_width * token_count,
        (indices, block_counts, _pad_entries(codes.values, DECODE_BLOCK), rows),
        jax.ShapeDtypeStruct((token_count, width), jnp.float32),
    )[0]


def compute_sampled_dot(x: TokenVectors, indices: Indices, mask: EntryMask, rows: LatentRows) -> Values:
    token_count, width = x.shape
    tile_width = _get_tile_width(width, DOT_TILE)
    padded_indices, block_counts = _skip_entries(indices, mask, DOT_BLOCK)
    partial_dots, _ = launch_kernel(
        functools.partial(_sampled_dot_kernel, tile_width=tile_width),
        width // tile_width * token_count,
        (padded_indices, block_counts, x, rows),
        jax.ShapeDtypeStruct((width // tile_width, *padded_indices.shape), jnp.float32),
    )
    return partial_dots.sum(0)[:, : indices.shape[1]]


def _decode_kernel(
    program: Program, inputs: tuple[Ref, ...], output: Ref, state: tuple[()], *, tile_width: int
) -> None:
    indices, block_counts, values, rows = inputs
    _, token, columns = _get_tile(program, indices.shape[0], tile_width)

    def add_block(block: Int[Array, ""], total: Float[Array, " tile"]) -> Float[Array, " tile"]:
        for offset in range(DECODE_BLOCK):
            entry = block * DECODE_BLOCK + offset
            total += values[token, entry] * program.load_row(rows, indices[token, entry], columns)
        return total

    zeros = program.make_zero_row(tile_width)
    output[token, columns] = jax.lax.fori_loop(0, block_counts[token], add_block, zeros)


def _sampled_dot_kernel(
    program: Program, inputs: tuple[Ref, ...], output: Ref, state: tuple[()], *, tile_width: int
) -> None:
    indices, block_counts, x, rows = inputs
    tile, token, columns = _get_tile(program, indices.shape[0], tile_width)
    x_row = program.load_row(x, token, columns)

    @pl.loop(0, block_counts[token])
    def _(block: Int[Array, ""]) -> None:
        entries = [block * DOT_BLOCK + offset for offset in range(DOT_BLOCK)]
        # All loads are issued before the first reduction, which synchronises the program's threads.
        products = [x_row * program.load_row(rows, indices[token, entry], columns) for entry in entries]
        for entry, row in zip(entries, products, strict=True):
            output[tile, token, entry] = row.sum()


def _get_tile(
    program: Program, token_count: int, tile_width: int
) -> tuple[Int[Array, ""], Int[Array, ""], pl.Slice]:
    """Return the program's tile index, its token, and the tile's columns."""
    tile = jax.lax.div(program.index, token_count)
    return tile, jax.lax.rem(program.index, token_count), pl.ds(tile * tile_width, tile_width)


def _get_tile_width(width: int, max_width: int) -> int:
    """Of the divisors of `width`, prefer those with the widest vector loads, and then the largest."""
    sizes = (size for size in range(THREAD_COUNT, max_width + 1, THREAD_COUNT) if width % size == 0)
    return max(sizes, key=lambda size: (get_vector_size(size), size))


def _skip_entries(
    indices: Indices, mask: EntryMask, block_size: int
) -> tuple[Indices, Int[Array, " tokens"]]:
    """Point masked entries at row 0, which stays cached, and count the blocks that each token needs."""
    block_numbers = jnp.arange(indices.shape[1]) // block_size + 1
    return _pad_entries(jnp.where(mask, indices, 0), block_size), jnp.where(mask, block_numbers[None], 0).max(
        1
    )


def _pad_entries(entries: Shaped[Array, "tokens k"], block_size: int) -> Shaped[Array, "tokens padded_k"]:
    return jnp.pad(entries, ((0, 0), (0, -entries.shape[1] % block_size)))
