"""The features that two languages share, for each SAE of a lens."""

from collections import Counter
from typing import Any

import numpy as np

from sae_jax.config.studies import SharingConfig
from sae_jax.data.prompts import Pairs
from sae_jax.features.evidence import ActivationMass
from sae_jax.features.pairs import compute_paired_sums
from sae_jax.features.sharing import Sharing
from sae_jax.probing.encoded import EncodedBatch
from sae_jax.probing.lens import Lens

MAX_LISTED_FEATURES = 100
"""The maximum count of shared features per SAE in the results."""


def compare_languages(
    lens: Lens, pairs: Pairs, config: SharingConfig, seed: int
) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """Return the results of `cross_lingual`, and a row for every eligible feature."""
    languages, masses = tuple(pairs.sentences), [ActivationMass(sae.latent_count) for sae in lens.saes]

    def accumulate_masses(batch: EncodedBatch) -> None:
        for sae_index, mass in enumerate(masses):
            mass.add(batch, sae_index)

    layers, shared_rows, eligible_rows = [], [], []
    for sae_index, sums in enumerate(compute_paired_sums(lens, pairs, config, seed, accumulate_masses)):
        rows = _describe_features(lens, sae_index, sums.compute_sharing(), masses[sae_index], languages)
        kind_counts = dict(Counter(row["kind"] for row in rows))
        layers.append({**lens.identify_sae(sae_index), **sums.summarise(), "kinds": kind_counts})
        shared_rows += [row for row in rows if row["kind"] == "shared"][:MAX_LISTED_FEATURES]
        eligible_rows += rows
    results = {
        "layers": layers,
        "languages": list(languages),
        "pairs": len(pairs),
        "dropped_rows": pairs.dropped_count,
        "features": shared_rows,
    }
    return results, eligible_rows


def _describe_features(
    lens: Lens, sae_index: int, sharing: Sharing, mass: ActivationMass, languages: tuple[str, ...]
) -> list[dict[str, Any]]:
    """Return a row for each eligible feature, in descending order of `r`."""
    order = np.argsort(-sharing.r, kind="stable")
    features = order[sharing.eligible[order]].tolist()
    kinds = sharing.get_kinds(languages)
    shared = sharing.rank_shared()
    promoted = dict(zip(shared, lens.get_promoted_tokens(sae_index, shared), strict=True))
    return [
        {
            **lens.identify_sae(sae_index),
            "feature": feature,
            "kind": str(kinds[feature]),
            **{
                name: round(float(getattr(sharing, name)[feature]), 4)
                for name in ("r", "unbinned_r", "shuffled_r")
            },
            **{
                f"sentences_{name}": int(count)
                for name, count in zip(languages, sharing.sentences[:, feature], strict=True)
            },
            **description,
            "promotes": promoted.get(feature, []),
        }
        for feature, description in zip(features, mass.describe(features), strict=True)
    ]
