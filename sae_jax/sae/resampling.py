"""Restarts dead latents along large residuals. It runs on each device, with static shapes."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from sae_jax.runtime.hardware import compute_einsum
from sae_jax.runtime.sharding import DATA, MODEL, all_reduce_sum
from sae_jax.sae.gradients import BatchOutputs
from sae_jax.sae.kernels import TokenVectors
from sae_jax.sae.update import EncoderForm, Restarts, normalize_rows

ACTIVATION_MARGIN = 3
"""A restarted latent's activation on its source token, as a multiple of that token's threshold."""
VALIDATION_TOKEN_COUNT, MAX_OTHER_FIRING_COUNT = 256, 3
"""A candidate is validated on this many sampled tokens, and may fire on this many besides its source."""
BATCH_THRESHOLD_MARGIN = 0.25
"""Divided by √k, the relative distance below the batch threshold that validation counts as firing. With a
threshold, a duplicate latent adds to the original instead of displacing it, which costs most at a small k."""

CandidateRows = Float[Array, "candidates width"]


class TokenSample(NamedTuple):
    """Tokens sampled by squared error, replicated over the mesh. Token i is the source of candidate i."""

    mapped_inputs: TokenVectors
    residuals: TokenVectors
    thresholds: Float[Array, "tokens 1"]
    """The activation that a latent must exceed: the batch threshold, or else the smallest of the top k."""
    target_norms: Float[Array, "tokens 1"]


def choose_restarts(
    key: PRNGKeyArray,
    form: EncoderForm,
    max_count: int,
    k: int,
    is_dead: Bool[Array, " latents"],
    targets: TokenVectors,
    outputs: BatchOutputs,
) -> Restarts:
    """Pair the first `max_count` dead latents with candidates, and choose those whose candidate is valid."""
    sample = _sample_tokens(key, max(max_count, VALIDATION_TOKEN_COUNT), targets, outputs)
    decoder, encoder_weights = _make_candidates(form, TokenSample(*(array[:max_count] for array in sample)))
    validation = TokenSample(*(array[:VALIDATION_TOKEN_COUNT] for array in sample))
    if outputs.batch_threshold is not None:
        validation = validation._replace(
            thresholds=(1 - BATCH_THRESHOLD_MARGIN / k**0.5) * validation.thresholds
        )
    is_valid = _validate_candidates(
        decoder, form.compose_encoder(decoder, encoder_weights), validation, outputs.mapped_inputs.dtype
    )

    counts = jax.lax.all_gather(is_dead.sum(), MODEL)
    earlier_shard_count = jnp.where(jnp.arange(len(counts)) < jax.lax.axis_index(MODEL), counts, 0).sum()
    rank = earlier_shard_count + jnp.cumsum(is_dead) - 1
    return Restarts(
        is_dead & is_valid.at[rank].get(mode="fill", fill_value=False), rank, decoder, encoder_weights
    )


def _sample_tokens(
    key: PRNGKeyArray, count: int, targets: TokenVectors, outputs: BatchOutputs
) -> TokenSample:
    """Sample at most `count` tokens without replacement. The result does not depend on the mesh."""
    errors = jax.lax.all_gather(jnp.square(outputs.residual).sum(1), DATA, tiled=True)
    # The largest of log weight plus Gumbel noise are a weighted sample without replacement.
    scores = jnp.log(errors) + jax.random.gumbel(key, errors.shape)
    values = outputs.codes.values
    owner, index = jnp.divmod(jax.lax.top_k(scores, min(count, len(scores)))[1], len(values))

    if outputs.batch_threshold is None:
        min_values = jax.lax.pmin(jnp.where(values > 0, values, jnp.inf).min(1), MODEL)[index, None]
        # On a token where nothing fires, any positive activation is in the top k.
        thresholds = jnp.where(jnp.isfinite(min_values), min_values, 1 / ACTIVATION_MARGIN)
    else:
        thresholds = jnp.full((len(index), 1), outputs.batch_threshold)
    target_norms = jnp.linalg.norm(targets[index], axis=1, keepdims=True)
    parts = (
        outputs.mapped_inputs[index].astype(jnp.float32),
        outputs.residual[index],
        thresholds,
        target_norms,
    )
    is_local = (owner == jax.lax.axis_index(DATA))[:, None]
    return TokenSample(*all_reduce_sum([jnp.where(is_local, part, 0) for part in parts], DATA))


def _make_candidates(form: EncoderForm, sources: TokenSample) -> tuple[CandidateRows, CandidateRows]:
    """Return decoder rows along the residuals, and encoder offsets with which they fire on `sources`."""
    mapped_inputs, decoder = sources.mapped_inputs, normalize_rows(sources.residuals)
    # A restart can be the next one's threshold, so they would grow geometrically. An activation of the
    # residual's norm cancels the residual, and the target's norm does not depend on earlier restarts.
    bound = jnp.minimum(jnp.linalg.norm(sources.residuals, axis=1, keepdims=True), sources.target_norms)
    activation = jnp.minimum(ACTIVATION_MARGIN * sources.thresholds, bound)
    tied_activation = (decoder * mapped_inputs).sum(1, keepdims=True) if form.is_tied else 0
    missing_activation = jax.nn.relu(activation - tied_activation)
    return decoder, missing_activation * mapped_inputs / (
        jnp.square(mapped_inputs).sum(1, keepdims=True) + 1e-6
    )


def _validate_candidates(
    decoder: CandidateRows, encoder: CandidateRows, sample: TokenSample, dtype: jax.typing.DTypeLike
) -> Bool[Array, " candidates"]:
    """A valid candidate fires on few tokens besides its source, and does not raise their summed error.

    Unselective restarts make the shared map shrink. That enlarges the next offsets, until training collapses.
    """
    activations = compute_einsum("td,cd->tc", sample.mapped_inputs, encoder, dtype)
    projections = compute_einsum("td,cd->tc", sample.residuals, decoder, dtype)
    is_firing = (activations > sample.thresholds) & ~jnp.eye(len(activations), len(decoder), dtype=bool)
    # A firing displaces one at the threshold, which removed about the threshold's square of error.
    error_changes = activations * (activations - 2 * projections) + jnp.square(sample.thresholds)
    is_selective = is_firing.sum(0) <= MAX_OTHER_FIRING_COUNT
    # A masked token has no residual, and so gives a zero row.
    return decoder.any(1) & is_selective & (jnp.where(is_firing, error_changes, 0).sum(0) <= 0)
