"""A user's vector as feature 0 of a dictionary, whose other rows are its controls."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from sae_jax.errors import UserError
from sae_jax.models.hooks import Site
from sae_jax.models.language_model import LanguageModel
from sae_jax.probing.lens import Lens
from sae_jax.probing.mask import measure_max_norm
from sae_jax.probing.prompt_table import PromptTable
from sae_jax.runtime import files
from sae_jax.sae.autoencoder import Autoencoder
from sae_jax.sae.kernels import Codes, Kernels
from sae_jax.sae.record import Origin
from sae_jax.sae.sae import Sae

MAX_SAMPLE_TOKEN_COUNT = 8192


class Projections(Autoencoder):
    """Each latent's activation is a signed projection less its mean, so all are active at every token."""

    def encode(self, x: Float[Array, "tokens width"], kernels: Kernels, axis: str | None = None) -> Codes:
        scores = self.compute_scores(x)
        return Codes(scores, jnp.indices(scores.shape)[1])

    def encode_dense(self, x: Float[Array, "tokens width"]) -> Float[Array, "tokens latents"]:
        return self.compute_scores(x)


def read_vector(path: str, width: int) -> Float[np.ndarray, " width"]:
    vector = np.asarray(files.read_array(path).squeeze(), np.float32)
    if vector.shape != (width,):
        raise UserError(f"own.vector has shape {vector.shape}, and must be one vector of width {width}")
    if not (np.isfinite(vector).all() and vector.any()):
        raise UserError("own.vector must be finite and not zero")
    return vector


def make_vector_lens(
    lens: Lens, tables: list[PromptTable], control_count: int, random: np.random.Generator
) -> Lens:
    """Centre the vector of a `make_uncentred_lens` on `tables`, and add controls with their covariance."""
    samples, site = [], lens.sites[0]
    for table in tables:
        encoded, activations = lens.encode_on_device(table.tokens, [site])
        tokens = random.permutation(np.flatnonzero(encoded.mask[0]))[: MAX_SAMPLE_TOKEN_COUNT // len(tables)]
        samples.append(np.asarray(activations[site].read(tokens)))
    max_norm = measure_max_norm(sample := np.concatenate(samples))
    sample = sample[np.linalg.norm(sample, axis=1) <= max_norm]
    mean = sample.mean(0)
    controls = random.standard_normal((control_count, len(sample)), np.float32) @ (sample - mean)
    rows = np.vstack([lens.get_decoder_rows(0), controls])
    return _make_lens(lens.model, site, rows, mean, max_norm, lens.context)


def make_uncentred_lens(
    model: LanguageModel, layer: int, vector: Float[np.ndarray, " width"], context: int | None
) -> Lens:
    model.decoder.architecture.check_layers([layer])
    return _make_lens(model, Site(layer), vector[None], np.zeros_like(vector), np.inf, context)


def _make_lens(
    model: LanguageModel,
    site: Site,
    rows: Float[np.ndarray, "latents width"],
    mean: Float[np.ndarray, " width"],
    max_norm: float,
    context: int | None,
) -> Lens:
    unit_rows = jnp.asarray(rows / np.linalg.norm(rows, axis=1, keepdims=True))
    weights = Projections(unit_rows, jnp.zeros(len(rows)), unit_rows, jnp.asarray(mean), len(rows))
    sae = Sae(weights, Origin(model.source.name, site.layer), None)
    return Lens.create_unchecked(model, [sae], [max_norm], context)
