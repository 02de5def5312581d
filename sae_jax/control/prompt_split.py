"""Splits a causal test's prompts into a selection set, for choosing and matching, and a test set."""

import numpy as np

from sae_jax.config.studies import PlannedTestConfig
from sae_jax.control.plan import Prompts
from sae_jax.data.hashes import DataHashes
from sae_jax.errors import UserError

MIN_SELECTION_COUNT = 16


def split_prompts(
    texts: Prompts,
    ranked_hashes: DataHashes,
    settings: PlannedTestConfig,
    seed: int,
    near_copies: bool,
    *,
    picks_features: bool = False,
    has_answers: bool = False,
) -> tuple[Prompts, Prompts]:
    """Return the selection prompts and the test prompts. No earlier ranking has seen a test prompt.

    With `picks_features`, the selection prompts hold no near copy of a test prompt either.
    """
    rows = list(zip(*texts.values(), strict=True))
    order = np.random.default_rng(seed).permutation(len(rows)).tolist()

    def find_unseen(hashes: DataHashes, near_copies: bool) -> list[int]:
        is_copy = np.any(
            [hashes.find_copies(language_texts, near_copies) for language_texts in texts.values()], axis=0
        )
        return [index for index in order if not is_copy[index]]

    # Prompts with answers are usually few, since someone has to write them.
    selection_count = min(MIN_SELECTION_COUNT, -(-len(rows) // 4)) if has_answers else -(-len(rows) // 2)
    test_indices = find_unseen(ranked_hashes, near_copies)[
        : min(settings.prompts, len(rows) - selection_count)
    ]
    if len(test_indices) < settings.fires_on:
        raise UserError(
            f"only {len(test_indices)} of the {len(rows):,} prompts can be tested on, since features are "
            f"picked and matched on others, and test.fires_on is {settings.fires_on}: give more prompts"
        )
    selection_indices = find_unseen(
        DataHashes.from_texts(text for index in test_indices for text in rows[index]),
        near_copies and picks_features,
    )
    if not selection_indices:
        raise UserError(
            "all prompts are near copies of the test prompts: give more distinct ones, "
            "or set data.drop_near_copies=false if they only share a template"
        )

    def select_prompts(indices: list[int]) -> Prompts:
        return {
            language: [language_texts[index] for index in indices]
            for language, language_texts in texts.items()
        }

    return select_prompts(selection_indices[: settings.selection_prompts]), select_prompts(test_indices)
