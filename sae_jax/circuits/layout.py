"""How an attribution sums over tokens: by position for one prompt, and by half for a table.

Scores are summed by group, and shown by column. A token whose group or column is negative is in none.
"""

from collections.abc import Sequence

import numpy as np

from sae_jax.probing.prompt_table import PromptTable, TokenisedPrompt
from sae_jax.probing.segments import PerToken

MEASURING_GROUP, RANKING_GROUP = 0, 1
MAX_TABLE_COLUMN_COUNT = 12

type Layout = PromptLayout | TableLayout


class PromptLayout:
    """The positions are the prompt's tokens, then the answer's that are inputs, and then the foil's."""

    def __init__(self, prompt: TokenisedPrompt) -> None:
        table = PromptTable.from_prompts([prompt])
        positions = table.tokens.positions
        is_foil_segment = np.cumsum(positions == 0) > 1
        is_new = ~is_foil_segment | (positions > np.flatnonzero(table.is_read)[0])
        self._positions = np.where(is_new, np.cumsum(is_new) - 1, positions)
        self.group_count = self.column_count = int(is_new.sum())
        self.is_measured = np.ones(1, bool)

    def get_groups(self, table: PromptTable, part: range) -> PerToken:
        return np.where(self._positions > 0, self._positions, -1)

    def get_columns(self, table: PromptTable) -> PerToken:
        return self._positions


class TableLayout:
    """The columns are the last tokens of the prompts, aligned at their ends."""

    group_count = 2

    def __init__(self, prompts: Sequence[TokenisedPrompt], seed: int) -> None:
        texts, text_indices = np.unique(
            np.array([prompt.text for prompt in prompts], object), return_inverse=True
        )
        # Rows with the same prompt stay in one half.
        self._groups = np.random.default_rng(seed).permutation(len(texts))[text_indices] % 2
        self.is_measured = self._groups == MEASURING_GROUP
        self._lengths = {prompt.text: len(prompt.ids) for prompt in prompts}
        self.column_count = min(max(self._lengths.values()), MAX_TABLE_COLUMN_COUNT)

    def get_groups(self, table: PromptTable, part: range) -> PerToken:
        return np.where(table.tokens.positions > 0, self._groups[part][table.tokens.text_indices], -1)

    def get_columns(self, table: PromptTable) -> PerToken:
        lengths = np.array([self._lengths[text] for text in table.tokens.texts])[table.tokens.text_indices]
        columns = table.tokens.positions - lengths + self.column_count
        return np.where(columns < self.column_count, columns, -1)
