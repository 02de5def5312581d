"""A Hugging Face model as a judge. Its score is the expected digit under its next-token distribution."""

import dataclasses
import os
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from sae_jax.control.judges.rubrics import Rubric
from sae_jax.control.judges.verdicts import MAX_SCORE, MIN_SCORE, Exchange, ScoreCallback
from sae_jax.errors import UserError
from sae_jax.models.batching import plan_batches, round_up_length
from sae_jax.models.decoder import Cache, Decoder
from sae_jax.models.language_model import LanguageModel
from sae_jax.runtime.execution import get_execution_config
from sae_jax.runtime.progress import create_progress_bar

SCORE_VALUES = np.arange(MIN_SCORE, MAX_SCORE + 1)
MIN_DIGIT_PROBABILITY = 0.05
"""Minimum total next-token probability of the `SCORE_VALUES` digits. Below it, the score is None."""


@dataclasses.dataclass(frozen=True)
class LocalJudge:
    model: LanguageModel
    rubric: Rubric

    @property
    def identity(self) -> str:
        return f"{self.model.source.name} {self.model.source.content_fingerprint} {self.rubric.instruction}"

    def score_exchanges(self, exchanges: Sequence[Exchange], store_scores: ScoreCallback) -> None:
        """Score `exchanges`, running their common token prefix once.

        An exchange that exceeds the model's context length gets no score.
        """
        scored_rows, decoder = (
            [self._tokenise_exchange(("", ""), score) for score in SCORE_VALUES.tolist()],
            self.model.decoder,
        )
        digit_ids = np.array([row[-1] for row in scored_rows])
        if len(set(digit_ids)) < len(SCORE_VALUES) or len({tuple(row[:-1]) for row in scored_rows}) > 1:
            raise UserError(
                f"{self.model.source.name} cannot judge: its tokenizer has no token for each of 1 to 5"
            )
        rows = [self._tokenise_exchange(exchange, MIN_SCORE)[:-1] for exchange in exchanges]
        prefix = os.path.commonprefix([scored_rows[0], self._tokenise_exchange(("a", ""), MIN_SCORE), *rows])
        indices = np.flatnonzero([len(row) <= decoder.architecture.max_context for row in rows])
        suffixes = [rows[index][len(prefix) :] for index in indices]
        # Pad to a fixed set of lengths, so that calls with different exchanges reuse compiled programs.
        padded_lengths = np.array([round_up_length(len(suffix), 3) for suffix in suffixes], int)
        prefix_cache = _build_prefix_cache(decoder, np.array([prefix])) if suffixes else None
        with create_progress_bar("judging", len(rows), "response") as bar:
            for batch in plan_batches(
                padded_lengths, lambda _, length: get_execution_config().chunk_token_count // length
            ):
                output = _compute_digit_probabilities(
                    decoder, prefix_cache, *batch.pad_rows(suffixes), digit_ids
                )
                probabilities = np.asarray(output, np.float64)[: batch.row_count]
                scores = [
                    p @ SCORE_VALUES / p.sum() if p.sum() >= MIN_DIGIT_PROBABILITY else None
                    for p in probabilities
                ]
                store_scores(indices[batch.indices[: batch.row_count]].tolist(), scores)
                bar.update(batch.row_count)

    def _tokenise_exchange(self, exchange: Exchange, score: int) -> list[int]:
        source, message = self.model.source, self.rubric.format_message(exchange)
        if source.tokenizer.chat_template:
            return source.tokenise([f"{source.render_chat(message)}Score: {score}"])[0]
        return [source.bos, *source.tokenise([f"{message}\nScore: {score}"], literal=True)[0]]


@jax.jit
def _build_prefix_cache(decoder: Decoder, tokens: Int[Array, "1 tokens"]) -> Cache | None:
    return decoder.run(decoder.embed(tokens, cache=decoder.create_cache(*tokens.shape)), ())[0].cache


@jax.jit
def _compute_digit_probabilities(
    decoder: Decoder,
    past: Cache,
    tokens: Int[Array, "batch tokens"],
    mask: Bool[Array, "batch tokens"],
    digit_ids: Int[Array, " scale"],
) -> Float[Array, "batch scale"]:
    last_hidden = decoder.run(decoder.embed(tokens, mask, past=past), ())[0].hidden[:, -1]
    return jnp.exp(decoder.compute_log_probabilities(last_hidden)[:, digit_ids])
