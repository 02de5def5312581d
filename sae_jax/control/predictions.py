"""Unembeds final residual streams in tiles, and compares their predictions with the unedited model's."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from sae_jax.models.decoder import LOGIT_TILE, Decoder
from sae_jax.models.vocabulary import Reference, reduce_vocabulary
from sae_jax.probing.prompt_table import NO_TOKEN, PromptTable, compute_readouts, make_next_token_readout
from sae_jax.probing.segments import PerToken
from sae_jax.probing.token_table import TokenTable


class FinalStreams(NamedTuple):
    table: TokenTable
    rows: PerToken
    """Indices into `table`."""
    tokens: PerToken
    """For each row, its token's index in the `PromptTable`."""


class Effects(NamedTuple):
    """For each edit and prompt, sums over the tokens that were read."""

    token_counts: Float[np.ndarray, "edits prompts"]
    log_probability: Float[np.ndarray, "edits prompts"]
    """The change in the log-probability of the true next token."""
    kl: Float[np.ndarray, "edits prompts"]
    marked: Float[np.ndarray, "edits prompts sets"]
    """The change in the log-probability of each set of marks."""

    def compute_means(self, sums: Float[np.ndarray, "edits prompts"]) -> Float[np.ndarray, " edits"]:
        return sums.sum(1) / np.maximum(self.token_counts.sum(1), 1)


class PredictionReader:
    def __init__(self, decoder: Decoder, table: PromptTable, unedited_finals: TokenTable) -> None:
        self._decoder, self._table, self._unedited = decoder, table, unedited_finals
        self._get_unedited_tile = functools.lru_cache(maxsize=2)(self._predict_tile)

    @functools.cached_property
    def _token_readouts(self) -> Float[np.ndarray, " tokens"]:
        tokens, readouts = np.flatnonzero(self._table.is_read), np.zeros(len(self._table.next_ids))
        readouts[tokens] = self._compute_readouts(FinalStreams(self._unedited, tokens, tokens), self._table)
        return readouts

    @property
    def readouts(self) -> Float[np.ndarray, " prompts"]:
        """Each prompt's readout in the unedited model."""
        return np.bincount(self._table.tokens.text_indices, self._token_readouts)

    def compute_readout_changes(self, finals: FinalStreams) -> Float[np.ndarray, " tokens"]:
        return self._compute_readouts(finals, self._table) - self._token_readouts[finals.tokens]

    @functools.cached_property
    def next_log_probabilities(self) -> Float[np.ndarray, " tokens"]:
        """The unedited log-probability of each true next token, or 0 where there is none."""
        tokens = np.arange(len(self._table.next_ids))
        targets, weights = make_next_token_readout(self._table.next_ids)
        table = self._table._replace(targets=targets, weights=weights)
        return self._compute_readouts(FinalStreams(self._unedited, tokens, tokens), table)

    def predict_top_ids(self, tokens: PerToken) -> PerToken:
        """Return the id that the unedited model finds likeliest after each of `tokens`."""
        top_ids = np.empty(len(tokens), int)
        for part, padded in _split_into_tiles(tokens >= 0):
            top_ids[part] = np.asarray(_find_top_ids(self._decoder, self._unedited.read(tokens[padded])))[
                : len(part)
            ]
        return top_ids

    def compare(
        self, finals: FinalStreams, marks: Int[np.ndarray, "tokens sets size"]
    ) -> Float[np.ndarray, "tokens measures"]:
        """Per token: 1, the change for the true next token, the KL, and the change for each set of marks."""
        measures, tiles = np.ones((len(finals.tokens), 3 + marks.shape[1])), finals.tokens // LOGIT_TILE
        for tile in np.unique(tiles).tolist():
            for part, padded in _split_into_tiles(tiles == tile):
                tokens = finals.tokens[padded]
                compared = _compare_predictions(
                    self._decoder,
                    self._get_unedited_tile(tile),
                    finals.table.read(finals.rows[padded]),
                    tokens % LOGIT_TILE,
                    self._table.next_ids[tokens],
                    marks[padded],
                )
                measures[part, 1:] = np.asarray(compared)[: len(part)]
        return measures

    def _compute_readouts(self, finals: FinalStreams, table: PromptTable) -> Float[np.ndarray, " tokens"]:
        targets, weights = table.targets[finals.tokens], table.weights[finals.tokens]
        readouts = np.zeros(len(weights))
        for is_contrast in (False, True):
            for part, padded in _split_into_tiles((weights.sum(1) == 0) == is_contrast):
                final = finals.table.read(finals.rows[padded])
                values = _compute_readouts(
                    self._decoder, final, targets[padded], weights[padded], is_contrast
                )
                readouts[part] = np.asarray(values)[: len(part)]
        return readouts

    def _predict_tile(self, tile: int) -> Float[Array, "tile vocabulary"]:
        final = self._unedited.read(np.arange(tile * LOGIT_TILE, (tile + 1) * LOGIT_TILE))
        return _compute_log_probabilities(self._decoder, final)


def _split_into_tiles(mask: Bool[np.ndarray, " tokens"]) -> Iterator[tuple[PerToken, PerToken]]:
    """Yield the indices where `mask` holds in parts, each with a copy that is padded to `LOGIT_TILE`."""
    indices = np.flatnonzero(mask)
    for start in range(0, len(indices), LOGIT_TILE):
        yield (part := indices[start : start + LOGIT_TILE]), np.resize(part, LOGIT_TILE)


_compute_log_probabilities = jax.jit(Decoder.compute_log_probabilities)
_compute_readouts = jax.jit(compute_readouts, static_argnames="is_contrast")


@jax.jit
def _find_top_ids(decoder: Decoder, final: Float[Array, "tile width"]) -> Int[Array, " tile"]:
    return decoder.compute_logits(final).argmax(1)


@jax.jit
def _compare_predictions(
    decoder: Decoder,
    unedited: Float[Array, "tile vocabulary"],
    edited: Float[Array, "tile width"],
    unedited_rows: Int[Array, " tile"],
    targets: Int[Array, " tile"],
    marks: Int[Array, "tile sets size"],
) -> Float[Array, "tile measures"]:
    ids = jnp.column_stack([targets, jnp.maximum(marks, 0).reshape(len(targets), -1)])
    after, kl = reduce_vocabulary(decoder, edited, ids, Reference(unedited, unedited_rows))
    before = unedited[unedited_rows[:, None], ids]
    marked_before, marked_after = (
        jax.nn.logsumexp(part[:, 1:].reshape(marks.shape), axis=-1, where=marks != NO_TOKEN)
        for part in (before, after)
    )
    return jnp.column_stack([after[:, 0] - before[:, 0], kl, marked_after - marked_before])
