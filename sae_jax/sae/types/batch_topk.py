"""BatchTopK (Bussmann et al. 2024): a batch keeps k activations per token, wherever the largest are."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from sae_jax.runtime.sharding import ALL, DATA, all_reduce_sum
from sae_jax.sae.types.topk import Candidates, Selection, TopK

BISECTION_COUNT = 24
MIN_CAPACITY = 12
"""A saved SAE has no capacity. With fewer candidates, training would hide firings that then add error."""


class BatchTopK(TopK):
    capacity_factor = 3
    has_batch_threshold = True

    @property
    def capacity(self) -> int:
        return max(super().capacity, MIN_CAPACITY)

    def select_active(self, candidates: Candidates) -> Selection:
        batch_threshold = self.compute_batch_threshold(candidates)
        is_active = candidates.scores > batch_threshold
        return Selection(jnp.where(is_active, candidates.scores, 0), is_active, batch_threshold)

    def compute_batch_threshold(self, candidates: Candidates) -> Float[Array, ""]:
        """Return the threshold that leaves k activations per token. Bisection exchanges only counts."""
        values, is_sharded = jax.lax.stop_gradient(candidates.scores), candidates.axis is not None
        target_count = self.k * (
            all_reduce_sum(candidates.mask.sum(), DATA) if is_sharded else candidates.mask.sum()
        )

        def bisect_bounds(_: int, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
            low, high = bounds
            active_count = (values > (middle := (low + high) / 2)).sum()
            is_above_target = (
                all_reduce_sum(active_count, ALL) if is_sharded else active_count
            ) > target_count
            return jnp.where(is_above_target, middle, low), jnp.where(is_above_target, high, middle)

        largest = jax.lax.pmax(values.max(), ALL) if is_sharded else values.max()
        return jax.lax.fori_loop(0, BISECTION_COUNT, bisect_bounds, (0 * largest, largest))[1]
