"""Splits labelled texts into a training half and a held-out half."""

import collections

import numpy as np
from jaxtyping import Bool

from sae_jax.data.hashes import DataHashes
from sae_jax.data.prompts import LabelledTable
from sae_jax.errors import UserError
from sae_jax.features.search import BOTH_LABELS, MIN_COUNT_PER_LABEL, halves


def split_by_label(
    table: LabelledTable, seed: int, drop_near_copies: bool = True
) -> Bool[np.ndarray, " rows"]:
    """Mark about half of each label's rows as held out. Rows that share a prompt stay on one side."""
    labels = np.asarray(table.labels)
    rows_by_group = collections.defaultdict(list)
    for row, group in enumerate(table.groups):
        rows_by_group[group].append(row)
    groups = list(rows_by_group.values())
    strata = np.array([labels[rows[0]] if len(set(labels[rows])) == 1 else BOTH_LABELS for rows in groups])
    is_held_out = halves(strata.tolist(), seed)
    texts = np.array(list(rows_by_group), object)
    # A near copy with the opposite label is a minimal pair and leaks no label, so it is kept.
    for label in (0, 1) if drop_near_copies else ():
        has_label = strata != 1 - label
        fitted_hashes = DataHashes.from_texts(texts[has_label & ~is_held_out])
        is_held_out[has_label] &= ~fitted_hashes.find_copies(texts[has_label], near_copies=True)
        if np.count_nonzero(has_label & is_held_out) < MIN_COUNT_PER_LABEL // 2:
            raise UserError(
                "nearly all held-out texts of one label are near copies of the others: give more distinct "
                "texts, or set data.drop_near_copies=false if they only share a template"
            )
    held_out = np.zeros(len(labels), bool)
    held_out[np.concatenate([groups[index] for index in np.flatnonzero(is_held_out)])] = True
    return held_out
