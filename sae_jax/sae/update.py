"""The optimiser's update, for plain JAX and for the fused GPU kernel.

The kernel calls these functions on one latent's rows, so they use elementwise operations and `dot` alone.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int

from sae_jax.runtime.hardware import compute_row_products

MOMENT_DECAY = 0.95
"""RMSProp's decay. Adam's momentum does not improve the FVU, and would take 50% more memory."""

WeightRow = Float[Array, "*latents width"]
type RowDot = Callable[[WeightRow, WeightRow], Array]


class EncoderForm(NamedTuple):
    """The part of a dictionary type's parameterisation that acts on each latent's rows. It is static."""

    is_tied: bool
    """Whether an encoder row is the decoder row plus its own weights, or its own weights alone."""
    relative_rate: float
    """The learning rate of those weights, as a multiple of the decoder's."""

    def compose_encoder(self, decoder: WeightRow, encoder_weights: WeightRow) -> WeightRow:
        return decoder + encoder_weights if self.is_tied else encoder_weights


class StepSize(NamedTuple):
    learning_rate: Float[Array, ""]
    gradient_scale: Float[Array, ""]
    """Converts the gradient of the summed loss to that of the mean."""


class RowState(NamedTuple):
    decoder: WeightRow
    encoder_weights: WeightRow
    decoder_moment: WeightRow
    encoder_moment: WeightRow


class Restarts(NamedTuple):
    """Applied by selection, which fuses into the optimiser's pass. A scatter would copy every matrix."""

    is_restarted: Bool[Array, " latents"]
    source: Int[Array, " latents"]
    """For a chosen latent, its row in the two arrays below."""
    decoder: Float[Array, "restarts width"]
    encoder_weights: Float[Array, "restarts width"]


def update_parameter(
    value: Array,
    moment: Array,
    gradient: Array,
    step_size: StepSize,
    relative_rate: float = 1.0,
    is_restarted: Array | bool = False,
    restart_value: Array | float = 0.0,
) -> tuple[Array, Array]:
    """Return the value and the moment after one RMSProp step, or `restart_value` and 0."""
    # Mosaic GPU does not broadcast the predicate of a selection.
    is_restarted = jnp.broadcast_to(is_restarted, value.shape)
    # Cleared before the update, the moments are still written in place.
    gradient, moment = (jnp.where(is_restarted, 0, x) for x in (gradient * step_size.gradient_scale, moment))
    optimiser = optax.chain(
        optax.scale_by_rms(MOMENT_DECAY, eps_in_sqrt=False),
        optax.scale_by_learning_rate(step_size.learning_rate * relative_rate),
    )
    update, (state, _) = optimiser.update(gradient, (optax.ScaleByRmsState(moment), optax.EmptyState()))
    return jnp.where(is_restarted, restart_value, optax.apply_updates(value, update)), state.nu


def update_rows(
    form: EncoderForm,
    state: RowState,
    gradients: tuple[WeightRow, WeightRow],
    step_size: StepSize,
    is_restarted: Array | bool,
    restart_rows: tuple[WeightRow, WeightRow],
    dot: RowDot = compute_row_products,
) -> RowState:
    """`gradients` and `restart_rows` each hold the decoder's and then the encoder offset's."""
    # Normalising would undo the gradient's component along the unit row.
    tangent = gradients[0] - dot(gradients[0], state.decoder) * state.decoder
    decoder, decoder_moment = update_parameter(
        state.decoder, state.decoder_moment, tangent, step_size, 1.0, is_restarted, restart_rows[0]
    )
    encoder, encoder_moment = update_parameter(
        state.encoder_weights,
        state.encoder_moment,
        gradients[1],
        step_size,
        form.relative_rate,
        is_restarted,
        restart_rows[1],
    )
    return RowState(normalize_rows(decoder, dot), encoder, decoder_moment, encoder_moment)


def normalize_rows(rows: WeightRow, dot: RowDot = compute_row_products) -> WeightRow:
    return rows * jax.lax.rsqrt(dot(rows, rows) + 1e-30)
