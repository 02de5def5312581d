"""Ranks features by their activation on a text in excess of a neutral baseline."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from sae_jax.probing.encoded import EncodedBatch
from sae_jax.probing.lens import Lens

type Baselines = Float[np.ndarray, "2 latents"]
"""Each feature's mean activation on the first token of a neutral text, and on later tokens."""


def compute_all_baselines(lens: Lens, neutral_texts: Sequence[str]) -> list[Baselines]:
    """Return the baselines of each SAE of `lens`.

    Some features fire on any token after BOS, and others only if that token is from the middle of a
    sentence. So `neutral_texts` are also encoded without their first word, and the larger mean is used.
    """
    fragments = [text[text.index(" ") :] for text in neutral_texts if " " in text]
    batches = [lens.encode(texts) for texts in (neutral_texts, fragments)]

    def compute_means(batch: EncodedBatch, sae_index: int) -> Baselines:
        masks = batch.positions == 1, batch.positions > 1
        return np.stack([batch.codes[sae_index][mask].mean(0) for mask in masks])

    return [
        np.maximum(*(compute_means(batch, index) for batch in batches)) for index in range(len(lens.saes))
    ]


def compute_baselines(lens: Lens, neutral_texts: Sequence[str]) -> Baselines:
    """Return the baselines of the first SAE of `lens`."""
    return compute_all_baselines(lens, neutral_texts)[0]


def rank_by_excess(
    encoded: EncodedBatch, baselines: Baselines, count: int, sae_index: int = 0
) -> list[tuple[int, float, float]]:
    """Return up to `count` active features as (index, maximum activation, maximum excess), by excess."""
    entries = encoded.codes[sae_index].tocoo()
    excess = entries.data - baselines[(encoded.positions[entries.row] > 1).astype(int), entries.col]
    maxima = np.full((2, baselines.shape[1]), -np.inf)
    for destination, values in zip(maxima, (entries.data, excess), strict=True):
        np.maximum.at(destination, entries.col, values)
    ranked = np.argsort(-maxima[1], kind="stable")[: min(count, len(set(entries.col)))]
    return [(feature, float(maxima[0, feature]), float(maxima[1, feature])) for feature in ranked.tolist()]
