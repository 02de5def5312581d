"""Top-k in Pallas by repeated extraction of the maximum, in on-chip memory. XLA would sort the rows."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from sae_jax.sae.kernels.base import Codes, Scores

MAX_COLUMN_COUNT = 4096
"""The maximum scores per token that fit in on-chip memory."""


def extract_largest(scores: Scores, k: int, block_row_count: int, compiler_params: Any) -> Codes:
    token_count, score_count = scores.shape
    if score_count > MAX_COLUMN_COUNT:
        return Codes(*jax.lax.top_k(scores, k))
    column_count, slot_count = pl.next_power_of_2(score_count), pl.next_power_of_2(k)
    # Minus infinity is reserved for padding and for extracted entries.
    finite = jnp.maximum(scores, jnp.finfo(scores.dtype).min)
    padded = jnp.pad(
        finite,
        ((0, -token_count % block_row_count), (0, column_count - score_count)),
        constant_values=-jnp.inf,
    )
    values, indices = create_kernel_call(
        functools.partial(_extract_largest_kernel, k=k),
        out_shape=[jax.ShapeDtypeStruct((len(padded), slot_count), jnp.float32)] * 2,
        grid=(len(padded) // block_row_count,),
        in_specs=[pl.BlockSpec((block_row_count, column_count), lambda block: (block, 0))],
        out_specs=[pl.BlockSpec((block_row_count, slot_count), lambda block: (block, 0))] * 2,
        compiler_params=compiler_params,
    )(padded)
    # A NaN equals no maximum, and so gets an out-of-range index.
    return Codes(
        values[:token_count, :k], jnp.minimum(indices[:token_count, :k].astype(jnp.int32), score_count - 1)
    )


def create_kernel_call(kernel: Callable[..., None], **options: Any) -> Callable[..., Any]:
    """`pallas_call`, which a CPU interprets."""
    interpreted, compiled = (
        pl.pallas_call(kernel, interpret=interpret, **options) for interpret in (True, False)
    )
    return functools.partial(jax.lax.platform_dependent, cpu=interpreted, default=compiled)


def _extract_largest_kernel(scores_ref: Any, values_ref: Any, indices_ref: Any, k: int) -> None:
    # Indices are floats, since every chip supports their minimum.
    columns = jax.lax.broadcasted_iota(jnp.int32, scores_ref.shape, 1).astype(jnp.float32)
    slots = jax.lax.broadcasted_iota(jnp.int32, values_ref.shape, 1)

    def extract_maximum(slot: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        scores, values, indices = carry
        maximum = scores.max(1, keepdims=True)
        index = jnp.where(scores == maximum, columns, float(MAX_COLUMN_COUNT)).min(1, keepdims=True)
        is_slot = slots == slot
        remaining_scores = jnp.where(columns == index, -jnp.inf, scores)
        return remaining_scores, jnp.where(is_slot, maximum, values), jnp.where(is_slot, index, indices)

    zeros = jnp.zeros(values_ref.shape, jnp.float32)
    _, values_ref[...], indices_ref[...] = jax.lax.fori_loop(
        0, k, extract_maximum, (scores_ref[...], zeros, zeros)
    )
