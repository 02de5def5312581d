"""The fraction of an SAE's features that recur across training seeds."""

import itertools
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Float

from sae_jax.features.directions import normalise_rows

TILE_SIZE = 1024
MIN_MATCH_COSINE = 0.7
"""The minimum decoder cosine of two matching features, after Paulo and Belrose (2025)."""

type Rows = Float[np.ndarray, "latents width"]


def compute_recurring_fraction(first: Rows, second: Rows) -> float:
    """Return the fraction of rows that are mutual nearest neighbours with cosine >= MIN_MATCH_COSINE."""
    first, second = normalise_rows(first), normalise_rows(second)

    def find_nearest_rows(rows: Rows, others: Rows) -> np.ndarray:
        return np.concatenate(
            [(tile @ others.T).argmax(1) for tile in np.split(rows, range(TILE_SIZE, len(rows), TILE_SIZE))]
        )

    forward_matches, backward_matches = find_nearest_rows(first, second), find_nearest_rows(second, first)
    return float(
        np.mean(
            (backward_matches[forward_matches] == np.arange(len(first)))
            & ((first * second[forward_matches]).sum(1) >= MIN_MATCH_COSINE)
        )
    )


def compare_seeds(decoders: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return the pairwise recurring fractions of each group of SAEs that differ only in their seed."""
    names_by_group = defaultdict(list)
    for name in decoders:
        names_by_group[re.sub(r"_seed\d+$", "", name)].append(name)
    comparisons = []
    for name, sae_names in names_by_group.items():
        pairs = itertools.combinations(sae_names, 2)
        if fractions := [
            compute_recurring_fraction(*(np.asarray(decoders[side]) for side in pair)) for pair in pairs
        ]:
            comparisons.append(
                {
                    "name": name,
                    "seeds": len(sae_names),
                    "share": float(np.mean(fractions)),
                    "by_pair": fractions,
                }
            )
    return comparisons
