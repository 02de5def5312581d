"""The user's own vectors or features, which are scored on the same axes as a selector's sites."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from sae_jax.config.control import ControlConfig
from sae_jax.control.sparse.candidates import SaeFeatures
from sae_jax.errors import UserError
from sae_jax.models.hooks import Site
from sae_jax.models.language_model import LanguageModel
from sae_jax.probing.fit import check_fit, get_site
from sae_jax.runtime import files
from sae_jax.sae.sae import Sae


@dataclasses.dataclass(frozen=True)
class UserDirections:
    site: Site
    vectors: Float[np.ndarray, "directions width"]
    strengths: Sequence[float] | None = None
    """Default: fitted."""
    every_token: bool = False
    features: SaeFeatures | None = None
    """Set if `vectors` are decoder rows."""

    def check_model(self, model: LanguageModel) -> None:
        architecture = model.decoder.architecture
        architecture.check_layers([self.site.layer])
        if self.features:
            check_fit(model.source, model.decoder, [self.features.sae], model.mesh)
        if self.vectors.ndim != 2 or self.vectors.shape[1] != architecture.width or not len(self.vectors):
            raise UserError(
                f"own.vector has shape {self.vectors.shape}, and must be [n, {architecture.width}]"
            )
        if not np.isfinite(self.vectors).all() or not self.vectors.any(1).all():
            raise UserError("a direction in own.vector or own.features is zero or not finite")
        if self.strengths is not None and len(self.strengths) != len(self.vectors):
            raise UserError(
                f"own.strengths has {len(self.strengths)} values for {len(self.vectors)} directions"
            )


def load_user_directions(config: ControlConfig, saes: Sequence[Sae]) -> UserDirections | None:
    """Return the directions that `config.own` names, if any. `own.features` index into `saes[0]`."""
    settings = config.own
    if settings.vector:
        vectors = np.atleast_2d(files.read_array(settings.vector).squeeze())
        return UserDirections(Site(config.layer or 0), vectors, settings.strengths, settings.every_token)
    if not settings.features:
        return None
    sae, indices = saes[0], list(settings.features)
    sae.check_features(indices)
    rows = np.asarray(sae.weights.decoder)[indices]
    return UserDirections(
        get_site(sae), rows, settings.strengths, settings.every_token, SaeFeatures(sae, indices)
    )
