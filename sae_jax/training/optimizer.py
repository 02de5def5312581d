"""Applies a gradient to all of an SAE's parameters, in plain JAX or through a fused kernel."""

import jax
from jaxtyping import Array, Float

from sae_jax.runtime.sharding import MODEL
from sae_jax.sae.gradients import Gradient
from sae_jax.sae.kernels import FusedUpdate, PerLatent, ProductRows
from sae_jax.sae.parameters import InputMap, Parameters
from sae_jax.sae.update import EncoderForm, Restarts, RowState, StepSize, update_parameter, update_rows

INPUT_MAP_RATE = 1.7
"""Divided by √width, the input map's relative learning rate. Each entry changes by about the rate, so a row's
norm changes by √width times the rate, and the map's norm by width times the rate."""


def apply_dense_gradient(
    form: EncoderForm,
    parameters: Parameters,
    moments: Parameters,
    gradient: Parameters,
    step_size: StepSize,
    restarts: Restarts,
) -> tuple[Parameters, Parameters]:
    """Return the new parameters and moments."""
    restart_decoder, restart_encoder = (rows.at[restarts.source].get(mode="clip") for rows in restarts[2:])
    row_state = update_rows(
        form,
        _get_row_state(parameters, moments),
        (gradient.decoder, gradient.encoder_weights),
        step_size,
        restarts.is_restarted[:, None],
        (restart_decoder, restart_encoder),
    )
    small_gradients = (gradient.encoder_bias, gradient.thresholds, gradient.decoder_bias, gradient.input_map)
    return _update_small_parameters(parameters, moments, row_state, *small_gradients, step_size, restarts)


def apply_sparse_gradient(
    form: EncoderForm,
    parameters: Parameters,
    moments: Parameters,
    rows: ProductRows,
    gradient: Gradient,
    step_size: StepSize,
    restarts: Restarts,
    kernels: FusedUpdate,
) -> tuple[Parameters, Parameters, ProductRows]:
    """Return the new parameters, moments and rounded rows."""
    (term,) = gradient.terms
    row_state, rows, scalar_gradients = kernels.apply_gradient(
        term, form, _get_row_state(parameters, moments), rows, step_size, restarts
    )
    small_gradients = (*scalar_gradients, gradient.decoder_bias, gradient.input_map)
    return *_update_small_parameters(
        parameters, moments, row_state, *small_gradients, step_size, restarts
    ), rows


def _get_row_state(parameters: Parameters, moments: Parameters) -> RowState:
    return RowState(parameters.decoder, parameters.encoder_weights, moments.decoder, moments.encoder_weights)


def _update_small_parameters(
    parameters: Parameters,
    moments: Parameters,
    row_state: RowState,
    encoder_bias_gradient: PerLatent,
    threshold_gradient: PerLatent | None,
    decoder_bias_gradient: Float[Array, " width"],
    input_map_gradient: InputMap | None,
    step_size: StepSize,
    restarts: Restarts,
) -> tuple[Parameters, Parameters]:
    """Update all but the two weight matrices, which `row_state` holds updated."""
    encoder_bias = update_parameter(
        parameters.encoder_bias,
        moments.encoder_bias,
        encoder_bias_gradient,
        step_size,
        1.0,
        restarts.is_restarted,
    )
    decoder_bias = update_parameter(
        parameters.decoder_bias, moments.decoder_bias, decoder_bias_gradient, step_size
    )
    input_map, input_map_moment = parameters.input_map, moments.input_map
    if input_map is not None and input_map_moment is not None and input_map_gradient is not None:
        input_map_rate = INPUT_MAP_RATE / len(input_map) ** 0.5
        input_map, input_map_moment = update_parameter(
            input_map, input_map_moment, input_map_gradient, step_size, input_map_rate
        )
    thresholds, threshold_moment = parameters.thresholds, moments.thresholds
    if thresholds is not None and threshold_moment is not None and threshold_gradient is not None:
        thresholds, threshold_moment = update_parameter(
            thresholds, threshold_moment, threshold_gradient, step_size, 1.0, restarts.is_restarted
        )
        # Zero-center the per-latent thresholds: `batch_threshold` holds their mean.
        thresholds -= jax.lax.pmean(thresholds.mean(), MODEL)
    return (
        Parameters(*row_state[:2], encoder_bias[0], decoder_bias[0], input_map, thresholds),
        Parameters(*row_state[2:], encoder_bias[1], decoder_bias[1], input_map_moment, threshold_moment),
    )
