"""One latent of one SAE: its examples, and the edits that act on it."""

import dataclasses
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import ArrayLike, Float

from sae_jax.api.results import Example, Examples
from sae_jax.data.hashes import DataHashes
from sae_jax.features.examples import find_top_examples
from sae_jax.probing.edits import FeatureEdit
from sae_jax.probing.steering import compute_dose_scale
from sae_jax.sae.sae import Sae

if TYPE_CHECKING:
    from sae_jax.api.sae_view import SaeView


@dataclasses.dataclass(frozen=True, repr=False)
class Feature:
    _view: SaeView
    index: int
    source_hashes: DataHashes = dataclasses.field(default_factory=DataHashes, compare=False)
    """Of the texts that it was picked on. A causal test keeps away from those."""
    activation: float | None = dataclasses.field(default=None, compare=False)
    """Its largest on the text that `find_features` picked it on."""

    @property
    def sae(self) -> Sae:
        return self._view.sae

    @property
    def direction(self) -> Float[np.ndarray, " width"]:
        """Its decoder row."""
        return np.asarray(self.sae.weights.decoder[self.index])

    def get_top_examples(self, count: int = 10) -> Examples:
        """Return the held-out passages on which it fires most, one for each row of tokens."""
        return Examples(map(Example, find_top_examples(self._view.held_out_batches, self.index, count)))

    def get_promoted_tokens(self) -> list[str]:
        """Return the tokens whose logits its decoder row raises most."""
        return self._view.lens.get_promoted_tokens(0, [self.index])[0]

    def make_steering_hook(self, dose: Float[ArrayLike, ""] = 1.0) -> FeatureEdit:
        """Add `dose` times its largest held-out activation along its decoder row."""
        return self._make_edit(
            dose * compute_dose_scale(self._view.held_out_batches, self.index), is_clamp=False
        )

    def make_ablation_hook(self) -> FeatureEdit:
        return self.make_clamp_hook(0.0)

    def make_clamp_hook(self, activation: Float[ArrayLike, ""]) -> FeatureEdit:
        """Set its activation at every token, whether it fired there or not."""
        return self._make_edit(activation, is_clamp=True)

    def _make_edit(self, amount: Float[ArrayLike, ""], is_clamp: bool) -> FeatureEdit:
        lens = self._view.lens
        return FeatureEdit.create(
            self.sae.device_weights, lens.sites[0], lens.max_norms[0], self.index, amount, is_clamp
        )

    def __repr__(self) -> str:
        activation = "" if self.activation is None else f", activation {self.activation:.3g}"
        return f"Feature({self.index} of {self.sae.origin.site_name}{activation})"

    def _repr_html_(self) -> str | None:
        if not self._view.has_held_out_text:
            return None
        promoted = ", ".join(map(repr, self.get_promoted_tokens()[:5]))
        return self.get_top_examples(5).render(
            f"Feature {self.index} of {self.sae.origin.site_name} promotes {promoted}"
        )
