"""Detects an SAE on the wrong model or layer, by its reference codes or else by its FVU."""

import functools
import os
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float

from sae_jax.errors import UserError
from sae_jax.models.decoder import Decoder
from sae_jax.models.hooks import Component, Site
from sae_jax.models.source import ModelSource
from sae_jax.probing.activations import Reader, read_token_activations
from sae_jax.probing.mask import compute_token_mask, measure_max_norm
from sae_jax.probing.provenance import Provenance
from sae_jax.runtime.hardware import compute_einsum
from sae_jax.sae.autoencoder import Autoencoder
from sae_jax.sae.record import get_common_bos
from sae_jax.sae.sae import Sae
from sae_jax.sae.sites import DictionarySites

TEST_TEXT = (
    "The town grew up around a ford in the river, and by 1850 it had three mills, a school and a weekly "
    "market. "
    'When the railway came, many families moved to the coast. "We never meant to stay," one of them wrote, '
    "but their children still live there. Today the region is known for its cheese, and for the birds that "
    "rest on its marshes each autumn."
)
MAX_MATCH_FVU, MIN_FVU_RATIO, MISMATCH_FVU = 0.5, 1.5, 0.9


def get_site(sae: Sae) -> Site:
    return Site.from_name(sae.layer, sae.origin.component)


def get_sites(sae: Sae) -> DictionarySites[Site]:
    """Return the sites that `sae` reads and writes."""
    if sae.origin.sites is None:
        return DictionarySites.from_site(get_site(sae))
    return sae.origin.sites.map_sites(lambda site: Site.from_name(*site))


def check_sites(source: ModelSource, saes: Iterable[Sae]) -> None:
    """Validate each SAE's width, family and layer, without loading the model's weights."""
    for sae in saes:
        sae.check_model(source.architecture.width, source.architecture.family)
        source.architecture.check_layers([site.layer for site in get_sites(sae).distinct])


def check_fit(
    source: ModelSource, decoder: Decoder, saes: Sequence[Sae], mesh: Mesh, allow_unnamed_model: bool = False
) -> list[float]:
    """Validate the SAEs against the model, and return each one's `max_norm` for the token mask.

    With `allow_unnamed_model`, a high FVU is accepted from an SAE that names no model.
    """
    check_sites(source, saes)
    source = source.with_bos(get_common_bos(sae.origin for sae in saes))
    context, max_norms = source.architecture.default_context, []

    def make_reader(component: Component) -> Reader:
        """Read every layer, so that one pass serves all SAEs."""
        return Reader(decoder, tuple(Site(layer, component) for layer in range(decoder.depth)), source.bos)

    @functools.cache
    def read_text_activations(component: Component) -> Float[np.ndarray, "layers tokens width"]:
        return read_token_activations(
            make_reader(component), [source.bos, *source.tokenise([TEST_TEXT])[0]][:context], mesh
        )

    @functools.cache
    def read_provenances(component: Component) -> list[Provenance]:
        return Provenance.from_model(source, make_reader(component), context, mesh)

    for sae in saes:
        layer, component = get_site(sae)
        if sae.reference_codes is None:
            _check_reconstruction(sae, read_text_activations(component), source.name, allow_unnamed_model)
            sample = read_text_activations(component)[layer]
        else:
            read_provenances(component)[layer].check_sae(sae, "that was given")
            sample = np.asarray(read_provenances(component)[layer].reference_activations)
        max_norms.append(sae.origin.max_norm or measure_max_norm(sample))
    return max_norms


def _check_reconstruction(
    sae: Sae,
    layer_activations: Float[np.ndarray, "layers tokens width"],
    model: str,
    allow_unnamed_model: bool,
) -> None:
    """Raise if the FVU indicates another layer, centring or model. Untrained baseline SAEs pass."""
    weights, layer = sae.device_weights, get_site(sae).layer
    candidates = {f"layer {layer_index}": (weights, x) for layer_index, x in enumerate(layer_activations)}
    candidates[f"{'un' * weights.centres}centred activations"] = (
        weights.replace(centres=not weights.centres),
        layer_activations[layer],
    )
    fvus = {
        name: np.nan_to_num(_compute_fvu(candidate_weights, x, measure_max_norm(x)), nan=np.inf)
        for name, (candidate_weights, x) in candidates.items()
    }
    fvu, best_name = fvus[f"layer {layer}"], min(fvus, key=fvus.__getitem__)
    if fvus[best_name] < min(MAX_MATCH_FVU, fvu / MIN_FVU_RATIO):
        raise UserError(
            f"the SAE is said to read {sae.origin.site_name}, but fits {best_name} of {model} better: "
            f"on a test text its FVU is {fvus[best_name]:.2f} there, against {fvu:.2f}"
        )
    # A local directory has no model name to compare with `sae.origin.model`.
    is_other_model = not os.path.isdir(model) and _get_short_name(sae.origin.model) != _get_short_name(model)
    if is_other_model and fvu > MISMATCH_FVU and not (allow_unnamed_model and sae.origin.model is None):
        raise UserError(
            f"the SAE does not fit {sae.origin.site_name} of {model}: its FVU on a test text is {fvu:.2f}"
        )


def _get_short_name(model: str | None) -> str:
    return (model or "").rpartition("/")[2].lower()


@jax.jit
def _compute_fvu(sae: Autoencoder, x: Float[Array, "tokens width"], max_norm: float) -> Float[Array, ""]:
    mask, (shift, scale) = (
        compute_token_mask(x, jnp.ones(len(x), bool), max_norm)[:, None],
        sae.compute_shift_and_scale(x),
    )
    reconstruction = (
        compute_einsum("tm,md->td", sae.encode_dense(x), sae.decoder, jnp.float32) + sae.decoder_bias[None]
    ) * scale + shift
    return jnp.square(x - reconstruction).sum(where=mask) / jnp.square(
        x - x.mean(0, where=mask, keepdims=True)
    ).sum(where=mask)
