"""Log-probabilities and KL from logits that are computed and reduced one tile of the vocabulary at a time.

On a CPU this halves the cost of a KL: a tile stays in cache, and no large buffer is mapped for each call.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from sae_jax.models.decoder import Decoder
from sae_jax.runtime.execution import get_execution_config


class Reference(NamedTuple):
    """The distributions that a KL is taken from."""

    log_probabilities: Float[Array, "distributions vocabulary"]
    rows: Int[Array, " tokens"]
    """Each token's distribution."""


class _Sums(NamedTuple):
    log_normaliser: Float[Array, " tokens"]
    target_logits: Float[Array, "tokens targets"]
    reference_mass: Float[Array, " tokens"]
    weighted_differences: Float[Array, " tokens"]


def reduce_vocabulary(
    decoder: Decoder,
    final: Float[Array, "tokens width"],
    targets: Int[Array, "tokens targets"],
    reference: Reference | None = None,
) -> tuple[Float[Array, "tokens targets"], Float[Array, " tokens"]]:
    """Return the log-probabilities of `targets`, and the KL from `reference`, or 0 if there is none."""
    size = decoder.architecture.vocabulary
    tile_size = min(get_execution_config().vocabulary_tile_size, size)
    compute_logits = decoder.make_logit_function(final)

    def add_tile(sums: _Sums, first_id: Int[Array, ""]) -> tuple[_Sums, None]:
        # The last tile overlaps the one before it, so that all have one shape.
        start = jnp.minimum(first_id, size - tile_size)
        ids = start + jnp.arange(tile_size)
        logits, is_new = compute_logits(ids), (ids >= first_id)[None]
        selected = jnp.take_along_axis(logits, jnp.clip(targets - start, 0, tile_size - 1), axis=1)
        sums = sums._replace(
            log_normaliser=jnp.logaddexp(sums.log_normaliser, jax.nn.logsumexp(logits, 1, where=is_new)),
            target_logits=jnp.where(targets >= start, selected, sums.target_logits),
        )
        if reference is None:
            return sums, None
        before = jax.lax.dynamic_slice_in_dim(reference.log_probabilities, start, tile_size, 1)[
            reference.rows
        ]
        mass = jnp.where(is_new, jnp.exp(before), 0)
        return sums._replace(
            reference_mass=sums.reference_mass + mass.sum(1),
            weighted_differences=sums.weighted_differences + (mass * (before - logits)).sum(1),
        ), None

    zeros = jnp.zeros(len(final))
    initial = _Sums(zeros + jnp.finfo(zeros.dtype).min, jnp.zeros(targets.shape), zeros, zeros)
    sums, _ = jax.lax.scan(add_tile, initial, jnp.arange(0, size, tile_size))
    kl = sums.weighted_differences + sums.reference_mass * sums.log_normaliser
    return sums.target_logits - sums.log_normaliser[:, None], kl
