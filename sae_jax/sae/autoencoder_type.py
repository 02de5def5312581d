"""The parameterisation in which an autoencoder is trained, and its folding into the weights that are saved.

The encoder is the decoder plus an offset, applied to the input after a linear map that all latents share.
Undoing the overlap between decoder rows is the same task for every latent, so the shared map learns it
from every token, where a free encoder row sees only the few on which it fires.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from sae_jax.runtime.hardware import compute_einsum
from sae_jax.sae.autoencoder import INITIAL_CAPACITY, Autoencoder
from sae_jax.sae.parameters import DictionaryType, InputMap, Parameters, SiteStatistics
from sae_jax.sae.update import EncoderForm, normalize_rows

ENCODER_GAIN = 0.5
"""At initialisation the k selected rows overlap, so a gain of 1 would overshoot the target."""
WHITENING_POWER = 0.25
VARIANCE_FLOOR = 0.01


class AutoencoderType(DictionaryType):
    encoder_form = EncoderForm(is_tied=True, relative_rate=0.2)
    has_input_map = True

    def calibrate_input_map(
        self, scaled_inputs: Float[np.ndarray, "tokens width"]
    ) -> Float[np.ndarray, "width width"]:
        """Return a map half way to whitening."""
        variances, directions = np.linalg.eigh(scaled_inputs.T @ scaled_inputs / len(scaled_inputs))
        gains = (variances + VARIANCE_FLOOR) ** -WHITENING_POWER
        gains *= ENCODER_GAIN / np.sqrt(np.mean(gains**2 * (variances + VARIANCE_FLOOR)))
        return (directions * gains) @ directions.T

    def initialise_parameters(
        self, key: PRNGKeyArray, shape: tuple[int, int, int], input_map: InputMap | None
    ) -> Parameters:
        latent_count, width, _ = shape
        decoder = normalize_rows(jax.random.normal(key, (latent_count, width)))
        return Parameters(
            decoder, jnp.zeros_like(decoder), jnp.zeros(latent_count), jnp.zeros(width), input_map
        )

    def fold_parameters(
        self,
        parameters: Parameters,
        statistics: Sequence[SiteStatistics],
        batch_threshold: Float[Array, ""] | None,
        k: int,
    ) -> Autoencoder:
        """Decoder rows keep unit norm, so codes have the model's units."""
        assert parameters.input_map is not None
        (site,), rows = (
            statistics,
            self.encoder_form.compose_encoder(parameters.decoder, parameters.encoder_weights),
        )
        encoder = compute_einsum("me,de->md", rows, parameters.input_map, jnp.float32)
        # `Autoencoder` subtracts the decoder's bias from its input, so the encoder's bias compensates.
        encoder_bias = parameters.encoder_bias + compute_einsum(
            "md,d->m", encoder, parameters.decoder_bias, jnp.float32
        )
        decoder_bias = site.mean + site.deviation * parameters.decoder_bias
        folded = Autoencoder(encoder, site.deviation * encoder_bias, parameters.decoder, decoder_bias, k)
        if batch_threshold is None:
            return folded
        offsets = jnp.zeros(len(rows)) if parameters.thresholds is None else parameters.thresholds
        return folded.replace(
            k=INITIAL_CAPACITY, threshold=site.deviation * jax.nn.relu(batch_threshold + offsets)
        )
