"""The objective and the optimiser, from their definitions: dense matrices, float64 and `jax.grad`."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np

from sae_jax.sae.parameters import Parameters

TYPE_NAMES = ("topk", "batch_topk", "matryoshka", "jumprelu")


def round_to(dtype, array):
    return np.asarray(array).astype(getattr(ml_dtypes, dtype, dtype)).astype(np.float64)


def mask_top_k(scores, k):
    """Each row's k largest positive scores. The last of equal scores wins."""
    mask = np.zeros(scores.shape, bool)
    np.put_along_axis(mask, np.argsort(scores, axis=1, kind="stable")[:, -k:], True, axis=1)
    return mask & (scores > 0)


def compute_gradient(
    parameters, x, targets, mask, dead, type_name, k, auxk=0.0, dtype="float32", is_tied=True
):
    """Return the squared error and the gradient of the summed loss.

    Which latents are active is decided from scores that are rounded to `dtype`, since a near tie would
    change a gradient row whole. All values are float64.
    """
    p = jax.tree.map(lambda array: np.asarray(array, np.float64), parameters)

    def compose_encoder(p):
        return p.decoder + p.encoder_weights if is_tied else p.encoder_weights

    mapped_inputs = round_to(
        dtype, x if p.input_map is None else round_to(dtype, x) @ round_to(dtype, p.input_map)
    )
    encoder = round_to(dtype, compose_encoder(jax.tree.map(np.asarray, parameters)))
    scores = (round_to(dtype, mapped_inputs @ encoder.T) + p.encoder_bias[None]) * mask[:, None]
    margins = scores if p.thresholds is None else (scores - p.thresholds[None]) * mask[:, None]
    active = candidates = mask_top_k(margins, k if type_name == "topk" else max(3 * k, 12))
    if type_name != "topk":
        batch_threshold = np.sort(margins * candidates, axis=None)[-k * mask.sum() - 1]
        active, near = (
            candidates & (margins > batch_threshold),
            candidates & (np.abs(margins - batch_threshold) < 0.1 * batch_threshold),
        )
    revived = mask_top_k(scores * dead[None], targets.shape[1] // 2)
    latent_count = len(p.decoder)
    prefix_sizes = [latent_count // 16, latent_count // 4] if type_name == "matryoshka" else []

    def compute_loss(p):
        scores = (x if p.input_map is None else x @ p.input_map) @ compose_encoder(p).T + p.encoder_bias[None]
        gate, loss = active, 0.0
        if type_name == "jumprelu":
            gate = (
                active
                - near / (0.2 * batch_threshold) * (p.thresholds - jax.lax.stop_gradient(p.thresholds))[None]
            )
            loss = batch_threshold**2 * gate.sum()
        codes = gate * jax.nn.relu(scores)
        for prefix in [*prefix_sizes, latent_count]:
            residual = (targets - codes[:, :prefix] @ p.decoder[:prefix] - p.decoder_bias[None]) * mask[
                :, None
            ]
            loss += jnp.square(residual).sum()
        loss += auxk * jnp.square(jax.lax.stop_gradient(residual) - (revived * scores) @ p.decoder).sum()
        return loss, jnp.square(residual).sum()

    with jax.enable_x64():
        gradient, squared_error = jax.jit(jax.grad(compute_loss, has_aux=True))(p)
        return float(squared_error), jax.device_get(gradient)


def apply_gradient(parameters, moments, gradient, learning_rate):
    """Return the parameters and the moments after one step on the gradient of the mean loss."""
    p, moments = jax.tree.map(lambda array: np.asarray(array, np.float64), (parameters, moments))
    parallel = (gradient.decoder * p.decoder).sum(1, keepdims=True) * p.decoder
    gradient = gradient.replace(decoder=gradient.decoder - parallel)
    moments = jax.tree.map(lambda moment, g: 0.95 * moment + 0.05 * g**2, moments, gradient)
    rates = Parameters(1, 0.2, 1, 1, 1.7 / len(p.input_map) ** 0.5, None if p.thresholds is None else 1)
    p = jax.tree.map(
        lambda value, g, moment, rate: value - learning_rate * rate * g / (np.sqrt(moment) + 1e-8),
        *(p, gradient, moments, rates),
    )
    return p.replace(
        decoder=p.decoder / np.linalg.norm(p.decoder, axis=1, keepdims=True),
        thresholds=None if p.thresholds is None else p.thresholds - p.thresholds.mean(),
    ), moments


def assert_norm_close(actual, expected, tolerance):
    """Compare each leaf by the norm of its error, relative to its own norm."""
    errors = jax.tree.map(
        lambda a, b: float(np.linalg.norm(np.asarray(a) - b) / np.linalg.norm(b)), actual, expected
    )
    assert all(error < tolerance for error in jax.tree.leaves(errors)), errors
