"""Shows what each attributed feature is: where it fires most, and which tokens it promotes."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from sae_jax.features.examples import find_top_examples
from sae_jax.models.source import TokenisedText
from sae_jax.probing.lens import FeatureId, Lens

EXAMPLE_COUNT, PROMOTED_COUNT = 3, 5


def collect_examples(
    lens: Lens, features: Sequence[FeatureId], texts: Sequence[str] | Sequence[TokenisedText]
) -> list[dict[str, Any]]:
    """Return each feature's `examples` from `texts`, and the tokens that it `promotes`."""
    saes = sorted({feature.sae for feature in features})
    if not saes:
        return []
    batches = [batch.drop_activations() for batch in lens.select_sae(*saes).stream(texts)]
    descriptions = {}
    for index, sae in enumerate(saes):
        latents = list({feature.latent for feature in features if feature.sae == sae})
        sae_batches = [dataclasses.replace(batch, codes=[batch.codes[index]]) for batch in batches]
        for latent, promoted in zip(latents, lens.get_promoted_tokens(sae, latents), strict=True):
            descriptions[sae, latent] = {
                "examples": find_top_examples(sae_batches, latent, EXAMPLE_COUNT),
                "promotes": promoted[:PROMOTED_COUNT],
            }
    return [descriptions[feature] for feature in features]
