"""For a CPU with nothing faster than float32: each multiplication scores two latents.

Inputs and half of the rows are rounded to small integers, so their products are integers. The other rows
are scaled down until their products lie within ±1/2, and added to the first half. One product of half the
size then holds one score in its integer part and another in its fraction. Each is off by about √width / 450
of the deviation of a random row's score. A fraction is off by more on the few tokens where its integer part
is large. So this is used for training and never for a result.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from sae_jax.runtime.hardware import compute_einsum, compute_row_products
from sae_jax.sae.kernels.base import Codes, LatentRows, PerLatent, TokenVectors
from sae_jax.sae.kernels.loops import Loops

QUANTISED_NORM = 180.0
"""A vector's norm before rounding. A larger one trades precision of the fraction for that of the integer."""
MIN_WEIGHT_COUNT = 2**22
"""With fewer encoder weights, the product does not dominate the step's time."""


class Paired(Loops):
    def select_latents(
        self, x: TokenVectors, rows: LatentRows, bias: PerLatent, k: int, thresholds: PerLatent | None = None
    ) -> Codes:
        if len(rows) % 2 or thresholds is not None:
            return super().select_latents(x, rows, bias, k, thresholds)
        # Rounding lengthens an input by at most half a unit per coordinate.
        fraction_divisor = 2.01 * QUANTISED_NORM * (QUANTISED_NORM + rows.shape[1] ** 0.5 / 2)
        row_scales = _compute_scales(rows).reshape(2, -1) * jnp.array([[1], [fraction_divisor]])
        integer_rows, fractional_rows = rows.reshape(2, -1, rows.shape[1]) / row_scales[:, :, None]
        packed = jnp.round(integer_rows) + fractional_rows

        def select_tile(tile: TokenVectors) -> Codes:
            token_scales = _compute_scales(tile)
            packed_scores = compute_einsum("td,md->tm", jnp.round(tile / token_scales), packed, jnp.float32)
            packed_scores = jax.lax.optimization_barrier(packed_scores)[:, None]
            # Chosen by `where`, both halves are written in one pass.
            parts = jnp.where(
                jnp.arange(2)[None, :, None] == 0,
                jnp.round(packed_scores),
                packed_scores - jnp.round(packed_scores),
            )
            scores = parts * token_scales[:, None] * row_scales[None] + bias.reshape(1, 2, -1)
            return self.top_k(scores.reshape(len(tile), -1), k)

        return self.map_token_tiles(select_tile, x)


def _compute_scales(vectors: Float[Array, "vectors width"]) -> Float[Array, "vectors 1"]:
    return jnp.sqrt(compute_row_products(vectors, vectors)) / QUANTISED_NORM + 1e-30
