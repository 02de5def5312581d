"""For a CPU: loops that never write out [tokens, latents] or [tokens, k, width]."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from sae_jax.runtime.hardware import prevent_fusion
from sae_jax.runtime.tiling import map_rows_in_tiles
from sae_jax.sae.kernels.base import (
    Codes,
    EntryMask,
    Indices,
    Kernels,
    LatentRows,
    PerLatent,
    TokenVectors,
    Values,
    gather_rows,
)

TILE_SIZE = 256
"""Tokens scored at once, so that the scores stay in cache."""
MAX_SCATTER_SIZE = 2**15
"""The maximum elements per scatter. XLA would parallelise a larger one, which is slower."""


class Loops(Kernels):
    def map_token_tiles(self, select: Callable[[TokenVectors], Codes], x: TokenVectors) -> Codes:
        return map_rows_in_tiles(select, TILE_SIZE, x)

    def decode_sparse(self, codes: Codes, rows: LatentRows) -> TokenVectors:
        """Fused into its consumers, the sum would keep all k gathered arrays alive while they run."""
        return prevent_fusion(functools.partial(super().decode_sparse, codes, rows), codes.values)

    def compute_sampled_dot(
        self, x: TokenVectors, indices: Indices, mask: EntryMask, rows: LatentRows
    ) -> Values:
        return jax.lax.map(
            lambda token: gather_rows(rows, token[1]) @ token[0], (x, jnp.where(mask, indices, 0))
        )

    def compute_row_gradient(self, codes: Codes, x: TokenVectors, latent_count: int) -> LatentRows:
        k, width = codes.values.shape[1], x.shape[1]
        entry_count = max(
            n for n in range(1, k + 1) if k % n == 0 and (n == 1 or n * width <= MAX_SCATTER_SIZE)
        )

        def add_entries(total: LatentRows, part: tuple[Codes, Int[Array, ""]]) -> tuple[LatentRows, None]:
            (values, indices), token = part
            updates = values[:, None] * gather_rows(x, token[None])
            return total.at[indices].add(updates, mode="promise_in_bounds"), None

        parts = Codes(*(array.reshape(-1, entry_count) for array in codes))
        # Constant zeros would be filled once for all callers, and then copied for each.
        zeros = jnp.full((latent_count, width), jax.lax.optimization_barrier(0 * parts.values[0, 0]))
        return jax.lax.scan(add_entries, zeros, (parts, jnp.arange(len(parts.values)) // (k // entry_count)))[
            0
        ]

    def sum_by_latent(self, codes: Codes, latent_count: int) -> PerLatent:
        """A CPU applies a scatter's updates in order, so the sum is deterministic."""
        return jnp.zeros(latent_count).at[codes.indices].add(codes.values)

    def sequence_after(self, predecessor: Float[Array, "rows columns"], indices: Indices) -> Indices:
        """Two of these loops at once take longer than one after the other."""
        return jnp.where(jnp.isnan(predecessor[0, 0]), 0, indices)
