"""Ranks all of an SAE's features for a text, or for a concept given by labelled texts."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.sparse
from jaxtyping import Bool, Float

from sae_jax.errors import UserError
from sae_jax.features.batch_cache import BatchDiskCache
from sae_jax.features.descriptions import describe_features
from sae_jax.features.specificity import Baselines, rank_by_excess
from sae_jax.probing.encoded import EncodedBatch
from sae_jax.probing.lens import Lens
from sae_jax.stats import compute_auc, compute_auc_with_interval

MIN_COUNT_PER_LABEL = 4
BOTH_LABELS = 2


def rank_for_text(
    lens: Lens, text: str, top: int, baselines: Sequence[Baselines] | None = None
) -> list[dict[str, Any]]:
    """Return each SAE's `top` features on `text`, ranked by their excess over `baselines`.

    `score` is a feature's maximum activation. Without `baselines`, the excess equals it.
    """
    encoded, entries = lens.encode([text]), []
    for sae_index, sae in enumerate(lens.saes):
        sae_baselines = baselines[sae_index] if baselines else np.zeros((2, sae.latent_count))
        ranked = rank_by_excess(encoded, sae_baselines, top, sae_index)
        features = [feature for feature, _, _ in ranked]
        for (feature, activation, excess), description, promoted_tokens in zip(
            ranked,
            describe_features([encoded], sae_index, features),
            lens.get_promoted_tokens(sae_index, features),
            strict=True,
        ):
            entries.append(
                {
                    **lens.identify_sae(sae_index),
                    "feature": feature,
                    "score": activation,
                    "excess": excess,
                    "token": description["tokens"][0],
                    **description,
                    "promotes": promoted_tokens,
                }
            )
    return sorted(entries, key=lambda entry: -entry["excess"])


def halves(labels: Sequence[int], seed: int) -> Bool[np.ndarray, " texts"]:
    """Mark half of each label's texts as held out. A label is a bool, or `BOTH_LABELS` for a group."""
    strata, rng, held_out = np.asarray(labels), np.random.default_rng(seed), np.zeros(len(labels), bool)
    if (count := min(np.count_nonzero(strata != label) for label in (0, 1))) < MIN_COUNT_PER_LABEL:
        raise UserError(
            f"a concept needs {MIN_COUNT_PER_LABEL} texts of each label, and one has {count} "
            "(rows with one prompt count once)"
        )
    for stratum in (0, 1, BOTH_LABELS):
        held_out[rng.permutation(np.flatnonzero(strata == stratum))[::2]] = True
    return held_out


def rank_for_concept(
    lens: Lens,
    texts: Sequence[str],
    labels: Sequence[bool],
    held_out: Bool[np.ndarray, " texts"],
    top: int,
    groups: Sequence[str] | None = None,
) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """Return the features, ranked by AUC on the texts that are not `held_out`, and each SAE's probe.

    The probe is a difference of means over the model's coordinates, max-pooled like the features.
    Texts with equal `groups` count as one observation in the intervals.
    """
    is_positive, sae_indices = np.asarray(labels), range(len(lens.saes))
    clusters = np.unique(groups, return_inverse=True)[1][held_out] if groups else None
    batches, pooled_batches = BatchDiskCache(), []
    for batch in lens.stream(texts):
        batches.add(batch)
        pooled_batches.append(
            [(batch.pool_codes(index), _max_pool_activations(batch, index)) for index in sae_indices]
        )

    def compute_held_out_auc(scores: np.ndarray) -> dict[str, Any]:
        return dict(
            zip(
                ("held_out_auc", "interval"),
                compute_auc_with_interval(scores, is_positive[held_out], clusters),
                strict=True,
            )
        )

    features, probes = [], []
    for sae_index in range(len(lens.saes)):
        pooled = scipy.sparse.vstack([parts[sae_index][0] for parts in pooled_batches], format="csr")
        scores, held_out_codes = (
            compute_auc(pooled[~held_out], is_positive[~held_out]),
            pooled[held_out].tocsc(),
        )
        ranked = np.argsort(-scores, kind="stable")[:top].tolist()
        for feature, description in zip(ranked, describe_features(batches, sae_index, ranked), strict=True):
            held_out_metrics = compute_held_out_auc(held_out_codes[:, [feature]].toarray().ravel())
            features.append(
                {
                    **lens.identify_sae(sae_index),
                    "feature": feature,
                    "score": float(scores[feature]),
                    **held_out_metrics,
                    **description,
                }
            )
        maxima = np.concatenate([parts[sae_index][1] for parts in pooled_batches])
        direction = maxima[~held_out & is_positive].mean(0) - maxima[~held_out & ~is_positive].mean(0)
        probes.append({**lens.identify_sae(sae_index), **compute_held_out_auc(maxima[held_out] @ direction)})
    return sorted(features, key=lambda entry: -entry["score"]), probes


def _max_pool_activations(encoded: EncodedBatch, sae_index: int) -> Float[np.ndarray, "texts width"]:
    """Return each coordinate's maximum over a text's unmasked tokens, or 0 if it has none."""
    activations, mask = encoded.activations[sae_index], encoded.mask[sae_index]
    maxima = np.full((len(encoded.texts), activations.shape[1]), -np.inf, np.float32)
    np.maximum.at(maxima, encoded.text_indices[mask], activations[mask])
    return np.where(np.isneginf(maxima), 0, maxima)
