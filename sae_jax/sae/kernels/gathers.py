"""For a GPU, in plain JAX: the step is bound by memory, so scores and gathered rows are bfloat16.

In float32, nothing here differs from the base class.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from sae_jax.sae.kernels.base import (
    GROUP_SIZE,
    Codes,
    Indices,
    Kernels,
    LatentRows,
    PerLatent,
    Scores,
    TokenVectors,
    gather_rows,
    is_grouped,
)

MAX_KEYED_COLUMNS = 2**16
"""Up to this many columns, a sort key keeps at least bfloat16's precision."""
MAX_SELECTION_SIZE = 96
"""For a larger k, XLA sorts whole rows."""


class Gathers(Kernels):
    def round_operand[T](self, operands: T) -> T:
        # Without the barrier, XLA fuses the conversion into each gather, which then reads float32.
        return jax.lax.optimization_barrier(jax.tree.map(lambda array: array.astype(self.dtype), operands))

    def select_latents(
        self, x: TokenVectors, rows: LatentRows, bias: PerLatent, k: int, thresholds: PerLatent | None = None
    ) -> Codes:
        if self.dtype == "float32" or thresholds is not None:
            return super().select_latents(x, rows, bias, k, thresholds)
        products = self.round_operand(jnp.einsum("td,md->tm", x.astype(self.dtype), rows.astype(self.dtype)))
        if not is_grouped(len(rows), k):
            return self.select_largest(products + bias[None], k)
        # Each stage adds the float32 bias itself, so that no float32 score matrix is written.
        grouped, grouped_bias = products.reshape(len(x), -1, GROUP_SIZE), bias.reshape(-1, GROUP_SIZE)

        def gather_scores(groups: Indices) -> Float[Array, "tokens k size"]:
            return self.gather_groups(grouped, groups) + gather_rows(grouped_bias, groups)

        return self.search_groups((grouped + grouped_bias[None]).max(-1), gather_scores, k)

    def select_largest(self, scores: Scores, k: int) -> Codes:
        """The unstable top-k breaks ties at random, so each key's lowest bits are replaced by its column."""
        column_count = scores.shape[1]
        if self.dtype == "float32" or column_count > MAX_KEYED_COLUMNS:
            return super().select_largest(scores, k)
        # With a nonzero mantissa, minus infinity would become NaN.
        bits = jnp.maximum(scores, jnp.finfo(jnp.float32).min).view(jnp.int32)
        keys = bits & -(1 << (column_count - 1).bit_length()) | jnp.arange(column_count)[None]
        indices = _find_top_keys(keys.view(jnp.float32), k)
        return Codes(jnp.take_along_axis(scores, indices, axis=1, mode="promise_in_bounds"), indices)


def _find_top_keys(keys: Scores, k: int) -> Indices:
    """The keys of a row are distinct, so each pass can exclude exactly those that were found before."""
    parts = []
    for start in range(0, k, MAX_SELECTION_SIZE):
        top_keys, indices = jax.lax.top_k(keys, min(MAX_SELECTION_SIZE, k - start), is_stable=False)
        keys = jnp.where(keys >= top_keys[:, -1:], -jnp.inf, keys)
        parts.append(indices)
    return jnp.concatenate(parts, axis=1)
