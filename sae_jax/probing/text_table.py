"""Texts as one flat table of tokens, in segments that each start at position 0."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from sae_jax.models.source import ModelSource
from sae_jax.probing.segments import PerToken


class TextTable(NamedTuple):
    """The first fields of `EncodedBatch`."""

    texts: list[str]
    text_indices: PerToken
    ids: PerToken
    positions: PerToken
    ends: PerToken

    @classmethod
    def from_texts(cls, source: ModelSource, texts: Sequence[Any], context: int) -> Self:
        """Split strings or `TokenisedText`s into segments of up to `context` tokens, each with a BOS."""
        if isinstance(texts[0], str):
            texts = source.tokenise_with_ends(texts)
        rows, segment_length, bos = [], context - 1, source.bos
        for text_index, (_, ids, ends) in enumerate(texts):
            # A BOS that the text spells at its start serves as the first segment's.
            first_index = int(ids[:1] == [bos])
            for start in range(first_index, max(len(ids), first_index + 1), segment_length):
                rows.append((text_index, bos, 0, ends[start - 1] if start else 0))
                window = range(start, min(start + segment_length, len(ids)))
                rows += [(text_index, ids[token], token - start + 1, ends[token]) for token in window]
        return cls([text.text for text in texts], *np.array(rows, np.int32).T)

    @classmethod
    def from_segments(cls, texts: Sequence[str], segments: Sequence[tuple[int, Sequence[int]]]) -> Self:
        """Each segment is a text's index and ids that are run as they are. They map to no characters."""
        rows = [(index, token, position, 0) for index, ids in segments for position, token in enumerate(ids)]
        return cls(list(texts), *np.array(rows, np.int32).T)

    def decode_tokens(self, source: ModelSource) -> list[str]:
        """Return each token's text. The tokens of one multi-byte character all get that character."""
        token_texts = []
        for ids in np.split(self.ids, np.flatnonzero(self.positions == 0)[1:]):
            text, _, ends = source.attach_text(ids.tolist())
            starts = {end: start for start, end in itertools.pairwise(sorted({0, *ends}))}
            token_texts += [text[starts.get(end, 0) : end] for end in ends]
        return token_texts

    @property
    def max_length(self) -> int:
        return int(self.positions.max()) + 1
