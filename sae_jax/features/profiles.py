"""What the feature browser shows of each feature: its statistics, examples and neighbours."""

import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from sae_jax.config.studies import SHARED, BrowseConfig
from sae_jax.data.prompts import Pairs
from sae_jax.errors import UserError
from sae_jax.features.batch_cache import BatchDiskCache
from sae_jax.features.descriptions import find_top_tokens
from sae_jax.features.directions import find_nearest_features
from sae_jax.features.examples import ExampleCollector, get_columns
from sae_jax.features.pairs import compute_paired_sums
from sae_jax.probing.encoded import EncodedBatch
from sae_jax.probing.lens import Lens


class FeatureProfile(NamedTuple):
    summary: dict[str, Any]
    """The feature's entry in results.json."""
    details: dict[str, Any]
    """The fields that only the page has."""


class _FeatureTotals(NamedTuple):
    token_count: int
    firing_counts: Float[np.ndarray, " latents"]
    activation_sums: Float[np.ndarray, " latents"]
    maxima: Float[np.ndarray, " latents"]


def build_profiles(
    lens: Lens,
    held_out_batches: Iterable[EncodedBatch],
    pairs: Pairs | None,
    selected_features: list[list[int]] | None,
    config: BrowseConfig,
) -> tuple[list[FeatureProfile], int]:
    """Return the profiles of each SAE's `selected_features`, and the count of unmasked held-out tokens.

    If `selected_features` is None, the `config.top` most shared or most active features are used.
    """
    texts, translations = BatchDiskCache(held_out_batches), BatchDiskCache()
    sums = compute_paired_sums(lens, pairs, config.sharing, config.seed, translations.add) if pairs else []
    sharings = [paired_sums.compute_sharing() for paired_sums in sums]
    if config.features == SHARED:
        selected_features = [sharing.rank_shared()[: config.top] for sharing in sharings]
        if not any(selected_features):
            raise UserError("these pairs show no shared feature: give more pairs, or leave `features` unset")

    profiles = []
    for sae_index, sae in enumerate(lens.saes):
        totals = _compute_feature_totals(texts, sae_index, sae.latent_count)
        features = (
            selected_features[sae_index]
            if selected_features
            else np.argsort(-totals.activation_sums, kind="stable")[: config.top].tolist()
        )
        collectors = _collect_examples(texts, translations, sae_index, features, totals.maxima, config.seed)
        nearest = find_nearest_features(np.asarray(sae.weights.decoder), features)
        all_features = sorted({*features, *(index for neighbours in nearest for index, _ in neighbours)})
        top_tokens = find_top_tokens(itertools.chain(texts, translations), sae_index, all_features)
        tokens = dict(zip(all_features, top_tokens, strict=True))
        for feature, promoted_tokens, neighbours, collector in zip(
            features, lens.get_promoted_tokens(sae_index, features), nearest, collectors, strict=True
        ):
            summary = {
                **lens.identify_sae(sae_index),
                "feature": feature,
                "tokens": tokens[feature],
                "rate": float(totals.firing_counts[feature]) / max(totals.token_count, 1),
                "maximum": float(totals.maxima[feature]),
                "r": round(float(sharings[sae_index].r[feature]), 3) if pairs else None,
            }
            details = {
                "neuronpedia": sae.neuronpedia and f"https://www.neuronpedia.org/{sae.neuronpedia}/{feature}",
                "promotes": promoted_tokens,
                "nearest": [(index, cosine, tokens[index]) for index, cosine in neighbours],
                **collector.to_json(),
            }
            profiles.append(FeatureProfile(summary, details))
    return profiles, totals.token_count


def _compute_feature_totals(
    batches: Iterable[EncodedBatch], sae_index: int, latent_count: int
) -> _FeatureTotals:
    token_count, (firing_counts, activation_sums, maxima) = 0, np.zeros((3, latent_count))
    for batch in batches:
        codes = batch.codes[sae_index]
        token_count += int(batch.mask[sae_index].sum())
        firing_counts += np.bincount(codes.indices, minlength=latent_count)
        activation_sums += np.bincount(codes.indices, codes.data, latent_count)
        np.maximum.at(maxima, codes.indices, codes.data)
    return _FeatureTotals(token_count, firing_counts, activation_sums, maxima)


def _collect_examples(
    texts: BatchDiskCache,
    translations: BatchDiskCache,
    sae_index: int,
    features: list[int],
    maxima: Float[np.ndarray, " latents"],
    seed: int,
) -> list[ExampleCollector]:
    collectors = [
        ExampleCollector(float(maxima[feature]), np.random.default_rng([seed, feature]))
        for feature in features
    ]
    for cache, add_batch in ((texts, ExampleCollector.add), (translations, ExampleCollector.add_pairs)):
        for batch in cache:
            for collector, activations in zip(
                collectors, get_columns(batch.codes[sae_index], features), strict=True
            ):
                add_batch(collector, batch, activations)
    return collectors
