"""What a plan edits: features, each with the decoder rows that serve as its controls."""

import dataclasses

import numpy as np
from jaxtyping import Float

from sae_jax.probing.lens import FeatureId, Lens


@dataclasses.dataclass(frozen=True)
class Subject:
    """One feature, or a group that is edited at once."""

    features: list[FeatureId]
    controls: list[list[int]]
    """Each control has one latent for each of `features`, of that feature's SAE."""

    def get_variant(self, index: int) -> list[FeatureId]:
        """Variant 0 is the features themselves, and the others are their controls."""
        if not index:
            return self.features
        latents = self.controls[index - 1]
        return [FeatureId(item.sae, latent) for item, latent in zip(self.features, latents, strict=True)]

    def get_rows(self, lens: Lens, variant: int) -> Float[np.ndarray, "features width"]:
        return np.array([lens.get_decoder_rows(sae)[latent] for sae, latent in self.get_variant(variant)])


@dataclasses.dataclass(frozen=True)
class SteeringSubject(Subject):
    amounts: list[list[float]]
    """For each variant, the multiple of each decoder row that dose 1 adds."""
    marks: dict[str, list[list[int]]]
    """By language, the ids on which each variant fires most. Empty if the readout is the user's."""


def match_gram_matrix(
    rows: Float[np.ndarray, "features width"], reference: Float[np.ndarray, "features width"]
) -> Float[np.ndarray, "features width"]:
    """Transform `rows` to have the norms and angles of `reference`.

    Aligned features add up where random rows cancel, so an untransformed control would be a smaller edit.
    """
    left, _, right = np.linalg.svd(rows.astype(np.float64), full_matrices=False)
    basis, singular_values, _ = np.linalg.svd(reference.astype(np.float64), full_matrices=False)
    return ((basis * singular_values) @ basis.T @ left @ right).astype(np.float32)
