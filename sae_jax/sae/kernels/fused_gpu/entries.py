"""Groups a sparse gradient's entries by latent, so that one program sums each latent in a fixed order."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from sae_jax.runtime.hardware import compute_einsum
from sae_jax.sae.kernels.base import LatentGradient, SparseGradient, gather_rows

MAX_FREQUENT_COUNT = 256
"""Firing rates follow Zipf's law. One program would sum thousands of rows for a frequent latent while the
GPU is idle, so up to this many of the most frequent get their gradient from a dense product."""


class LatentEntries(NamedTuple):
    """The first four arrays are indexed by rank, with the most frequent latent first."""

    latents: Int[Array, " latents"]
    segments: Int[Array, " latents"]
    starts: Int[Array, " latents"]
    stops: Int[Array, " latents"]
    """With `starts`, a latent's range in the entry arrays. It is empty for the frequent latents."""
    tokens: Int[Array, " entries"]
    values: Float[Array, " entries"]
    score_gradient: Float[Array, " entries"]
    threshold_gradient: Float[Array, " entries"] | None
    mapped_inputs: Float[Array, "tokens width"]
    output_gradients: Float[Array, "segments tokens width"]
    frequent: LatentGradient
    """The frequent latents' gradient, by rank. Its `decoder` excludes a tied encoder's gradient."""


def group_entries(gradient: SparseGradient) -> LatentEntries:
    (token_count, capacity), latent_count = gradient.indices.shape, len(gradient.latent_segments)
    keys = jnp.where(gradient.support, gradient.indices, latent_count).ravel()
    sorted_keys, entry_order = _sort_integers(keys, latent_count)
    queries = jnp.arange(latent_count + 1, dtype=sorted_keys.dtype)
    bounds = jnp.searchsorted(sorted_keys, queries, method="scan_unrolled")
    _, latents = _sort_integers(token_count - jnp.diff(bounds), token_count)

    frequent_count = min(MAX_FREQUENT_COUNT, -(-latent_count // 16))
    starts = gather_rows(bounds, latents)
    stops = jnp.where(jnp.arange(latent_count) < frequent_count, starts, gather_rows(bounds, latents + 1))
    values, score_gradient, threshold_gradient = jax.tree.map(
        lambda array: gather_rows(array.ravel(), entry_order),
        (gradient.values, gradient.score_gradient, gradient.threshold_gradient),
    )
    return LatentEntries(
        latents,
        gather_rows(gradient.latent_segments, latents),
        starts,
        stops,
        entry_order // capacity,
        values,
        score_gradient,
        threshold_gradient,
        gradient.mapped_inputs,
        gradient.output_gradients,
        _sum_densely(gradient, latents[:frequent_count]),
    )


def _sort_integers(
    keys: Int[Array, " size"], max_key: int
) -> tuple[Int[Array, " size"], Int[Array, " size"]]:
    """Return the sorted keys and their stable order. A radix sort takes one pass per byte of the dtype."""
    dtype = np.promote_types(np.min_scalar_type(max_key), np.uint16)
    return jax.lax.sort_key_val(keys.astype(dtype), jnp.arange(len(keys)))


def _sum_densely(gradient: SparseGradient, latents: Int[Array, " count"]) -> LatentGradient:
    count, dtype = len(latents), gradient.mapped_inputs.dtype
    ranks = (
        jnp.full(len(gradient.latent_segments), count).at[latents].set(jnp.arange(count), unique_indices=True)
    )
    columns = jnp.where(gradient.support, gather_rows(ranks, gradient.indices), count)
    rows = jnp.arange(len(columns))[:, None]
    values, score_gradient, threshold_gradient = jax.tree.map(
        lambda array: (
            jnp.zeros((len(columns), count)).at[rows, columns].set(array, mode="drop", unique_indices=True)
        ),
        (gradient.values, gradient.score_gradient, gradient.threshold_gradient),
    )
    in_segment = (
        jnp.arange(len(gradient.output_gradients))[:, None]
        == gather_rows(gradient.latent_segments, latents)[None]
    )
    segment_values = jnp.where(in_segment[:, None], values[None], 0)
    return LatentGradient(
        compute_einsum("stm,std->md", segment_values, gradient.output_gradients, dtype),
        compute_einsum("tm,td->md", score_gradient, gradient.mapped_inputs, dtype),
        *jax.tree.map(lambda array: array.sum(0), (score_gradient, threshold_gradient)),
    )
