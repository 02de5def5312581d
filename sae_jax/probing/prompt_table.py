"""Tokenised prompts with their readout: a weighted sum of log-probabilities that an edit may change."""

import os
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Array, Bool, Float, Int

from sae_jax.data.answers import Prompt
from sae_jax.errors import UserError
from sae_jax.models.decoder import Decoder
from sae_jax.models.source import ModelSource
from sae_jax.models.vocabulary import reduce_vocabulary
from sae_jax.probing.segments import PerToken
from sae_jax.probing.text_table import TextTable

NO_TOKEN = -1
MAX_PROMPT_TOKEN_COUNT = 1024
"""Of a prompt with its answer, which cannot be split into segments as a plain text is."""


class TokenisedPrompt(NamedTuple):
    text: str
    ids: list[int]
    answer: list[int]
    foil: list[int]


class PromptTable(NamedTuple):
    tokens: TextTable
    next_ids: PerToken
    """The true next token, or `NO_TOKEN`."""
    reaches_readout: Bool[np.ndarray, " tokens"]
    targets: Int[np.ndarray, "tokens 2"]
    weights: Float[np.ndarray, "tokens 2"]
    """A prompt's readout sums, over its tokens, these times the log-probabilities of `targets`."""

    @classmethod
    def from_texts(cls, source: ModelSource, texts: Sequence[str], context: int) -> Self:
        """The readout is the summed log-probability of each text's own tokens."""
        tokens = TextTable.from_texts(source, texts, context)
        next_ids = _shift_ids(tokens)
        return cls(tokens, next_ids, next_ids != NO_TOKEN, *make_next_token_readout(next_ids))

    @classmethod
    def from_prompts(cls, prompts: Sequence[TokenisedPrompt]) -> Self:
        """The readout is each answer's log-probability, less its foil's. With no answer, it is empty."""
        segments: list[tuple[int, list[int]]] = []
        reads: list[tuple[int, int, int]] = []
        last_next_ids, token_count = [], 0
        for index, (_, ids, answer, foil) in enumerate(prompts):
            # The log-probabilities of a common prefix cancel.
            shared = os.path.commonprefix([answer[:-1], foil[:-1]]) or []
            ids, answer, foil = [*ids, *shared], answer[len(shared) :], foil[len(shared) :]
            last_token = token_count + len(ids) - 1
            reads += [(last_token, 1, token) for token in foil[:1]]
            # A foil's later tokens need a segment of their own.
            for slot, continuation in enumerate([answer, foil][: 1 + (len(foil) > 1)]):
                reads += [
                    (token_count + len(ids) - 1 + offset, slot, token)
                    for offset, token in list(enumerate(continuation))[slot:]
                ]
                segments.append((index, [*ids, *continuation[:-1]]))
                last_next_ids.append(continuation[-1] if continuation else NO_TOKEN)
                token_count += len(segments[-1][1])
        tokens = TextTable.from_segments([prompt.text for prompt in prompts], segments)
        next_ids = _shift_ids(tokens)
        next_ids[next_ids == NO_TOKEN] = last_next_ids
        targets, weights = np.zeros((token_count, 2), np.int32), np.zeros((token_count, 2), np.float32)
        for token, slot, target in reads:
            targets[token, slot], weights[token, slot] = target, (1, -1)[slot]
        return cls(tokens, next_ids, np.ones(token_count, bool), targets, weights)

    @property
    def is_read(self) -> Bool[np.ndarray, " tokens"]:
        return self.weights.any(1)


def tokenise_prompts(
    source: ModelSource, prompts: Sequence[Prompt], chat: bool, can_truncate: bool = False
) -> list[TokenisedPrompt]:
    """Tokenise each answer and foil as it follows its prompt.

    With `can_truncate`, a prompt that is too long keeps its first token and its end.
    """
    texts = [source.render_chat(prompt.text) if chat else prompt.text for prompt in prompts]
    tokenise = source.tokenise if chat else source.tokenise_with_bos
    rows = tokenise(texts)

    def tokenise_continuations(words: Sequence[str]) -> list[list[int]]:
        joined_rows = tokenise([text + word for text, word in zip(texts, words, strict=True)])
        return [
            joined[len(row) :] if joined[: len(row)] == row else _tokenise_alone(source, word)
            for row, joined, word in zip(rows, joined_rows, words, strict=True)
        ]

    original_texts, answers, foils = zip(*prompts, strict=True)
    parts = original_texts, rows, tokenise_continuations(answers), tokenise_continuations(foils)
    tokenised = list(map(TokenisedPrompt, *parts, strict=True))
    max_length = min(MAX_PROMPT_TOKEN_COUNT, source.architecture.max_context)
    if can_truncate:
        tokenised = [item._replace(ids=[item.ids[0], *item.ids[1:][1 - max_length :]]) for item in tokenised]
    for prompt, (text, ids, answer, foil) in zip(prompts, tokenised, strict=True):
        if (length := len(ids) + max(len(answer), len(foil), 1) - 1) > max_length:
            raise UserError(
                f"the prompt {text[:40]!r} has {length:,} tokens, and the limit is {max_length:,}"
            )
        if prompt.answer and not answer:
            raise UserError(f"the answer {prompt.answer!r} adds no token to the prompt {text[:40]!r}")
        if foil and answer == foil:
            raise UserError(f"the prompt {text[:40]!r} has {prompt.answer!r} as both its answer and its foil")
    return tokenised


def make_next_token_readout(
    next_ids: PerToken,
) -> tuple[Int[np.ndarray, "tokens 2"], Float[np.ndarray, "tokens 2"]]:
    """Return the `targets` and `weights` that read the log-probability of each of `next_ids`."""
    targets = np.column_stack([np.maximum(next_ids, 0)] * 2).astype(np.int32)
    return targets, np.outer(next_ids != NO_TOKEN, [1, 0]).astype(np.float32)


def compute_readouts(
    decoder: Decoder,
    final: Float[Array, "tokens width"],
    targets: Int[Array, "tokens 2"],
    weights: Float[Array, "tokens 2"],
    is_contrast: bool,
) -> Float[Array, " tokens"]:
    """With `is_contrast`, each token's weights sum to 0, so the softmax's normaliser is not needed."""
    if is_contrast:
        return (weights * decoder.compute_selected_logits(final, targets)).sum(1)
    return (weights * reduce_vocabulary(decoder, final, targets)[0]).sum(1)


def _shift_ids(tokens: TextTable) -> PerToken:
    return np.where(np.roll(tokens.positions, -1) > 0, np.roll(tokens.ids, -1), NO_TOKEN)


def _tokenise_alone(source: ModelSource, word: str) -> list[int]:
    """For a word that would merge with the prompt's last token. SentencePiece marks a text's start."""
    separator, row = source.tokenise(["\n", f"\n{word}"])
    return row[len(separator) :] if row[: len(separator)] == separator else source.tokenise([word])[0]
