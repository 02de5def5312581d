"""Next-token losses from last residual streams, a tile of logits at a time."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Bool, Float, Int, PyTree

from sae_jax.data.rows import RowBatch
from sae_jax.evaluation.step import Mask
from sae_jax.models.decoder import LOGIT_TILE, Decoder
from sae_jax.models.hooks import Activation
from sae_jax.runtime.hardware import DETERMINISTIC_OPTIONS
from sae_jax.runtime.sharding import ALL, map_over_devices
from sae_jax.runtime.tiling import map_tiles

type Hidden = Float[Array, "tile width"]


@jax.jit(static_argnames="mesh", compiler_options=DETERMINISTIC_OPTIONS)
def compute_spliced_losses(
    decoder: Decoder,
    rows: RowBatch,
    is_usable: Mask,
    clean: Activation,
    spliced: list[Activation],
    mesh: Mesh,
) -> tuple[Int[Array, ""], Float[Array, ""], Float[Array, "saes 2"]]:
    """Return the prediction count, the summed clean loss, and each splice's summed loss and KL."""

    def run_shard(
        decoder: Decoder, rows: RowBatch, is_usable: Mask, clean: Activation, spliced: list[Activation]
    ) -> tuple[Array, Array, Array]:
        decoder = _gather_unembedding(decoder)

        def compute_tile_losses(
            clean: Hidden, spliced: Array, targets: Array, target_mask: Array
        ) -> tuple[Array, Array]:
            clean_log_probabilities = decoder.compute_log_probabilities(clean)

            def compute_loss_and_kl(hidden: Hidden) -> Float[Array, " 2"]:
                spliced_log_probabilities = decoder.compute_log_probabilities(hidden)
                kl = (
                    jnp.exp(clean_log_probabilities) * (clean_log_probabilities - spliced_log_probabilities)
                ).sum(1, keepdims=True)
                return jnp.stack(
                    [
                        _sum_cross_entropy(spliced_log_probabilities, targets, target_mask),
                        kl.sum(where=target_mask),
                    ]
                )

            return _sum_cross_entropy(clean_log_probabilities, targets, target_mask), jax.lax.map(
                compute_loss_and_kl, spliced.swapaxes(0, 1)
            )

        targets, target_mask = _get_targets(rows, is_usable)
        parts = (
            clean[:, :-1],
            jnp.stack(spliced, axis=2)[:, :-1],
            targets[..., None],
            target_mask[..., None],
        )
        sums = _sum_over_tiles(compute_tile_losses, *(jax.lax.collapse(part, 0, 2) for part in parts))
        return jax.lax.psum((target_mask.sum(), *sums), ALL)

    in_specs = (decoder.get_specs(), P(ALL), P(ALL), P(ALL), P(ALL))
    return map_over_devices(run_shard, mesh, in_specs, P())(decoder, rows, is_usable, clean, spliced)


@jax.jit(static_argnames=("has_identical_rows", "mesh"), compiler_options=DETERMINISTIC_OPTIONS)
def compute_summed_loss(
    decoder: Decoder,
    rows: RowBatch,
    is_usable: Mask,
    hidden: Activation,
    has_identical_rows: bool,
    mesh: Mesh,
) -> Float[Array, ""]:
    """Return the summed cross-entropy. With `has_identical_rows`, only one row is unembedded."""

    def run_shard(decoder: Decoder, rows: RowBatch, is_usable: Mask, hidden: Activation) -> Float[Array, ""]:
        decoder, (targets, target_mask) = _gather_unembedding(decoder), _get_targets(rows, is_usable)
        if has_identical_rows:
            parts = (hidden[0, :-1], targets.T, target_mask.T)
        else:
            parts = (
                jax.lax.collapse(hidden[:, :-1], 0, 2),
                targets.reshape(-1, 1),
                target_mask.reshape(-1, 1),
            )
        total = _sum_over_tiles(
            lambda tile_hidden, *rest: _sum_cross_entropy(
                decoder.compute_log_probabilities(tile_hidden), *rest
            ),
            *parts,
        )
        return jax.lax.psum(total, ALL)

    in_specs = (decoder.get_specs(), P(ALL), P(ALL), P(ALL))
    return map_over_devices(run_shard, mesh, in_specs, P())(decoder, rows, is_usable, hidden)


def _gather_unembedding(decoder: Decoder) -> Decoder:
    return decoder.replace(unembedding=(decoder.unembedding or decoder.embedding).gather_weight())


def _get_targets(
    rows: RowBatch, is_usable: Mask
) -> tuple[Int[Array, "rows context-1"], Bool[Array, "rows context-1"]]:
    """Return the next-token targets, and the mask of those that count towards the loss."""
    return jnp.asarray(rows.content)[:, 1:], is_usable[:, :-1] & is_usable[:, 1:]


def _sum_cross_entropy(
    log_probabilities: Float[Array, "tile vocabulary"],
    targets: Int[Array, "tile targets"],
    target_mask: Bool[Array, "tile targets"],
) -> Float[Array, ""]:
    return -jnp.take_along_axis(log_probabilities, targets, axis=1).sum(where=target_mask)


def _sum_over_tiles(compute_tile_losses: Callable[..., PyTree], *per_token: Array) -> PyTree:
    sums = map_tiles(compute_tile_losses, LOGIT_TILE, *per_token)
    return jax.tree.map(lambda by_tile: by_tile.sum(0), sums)
