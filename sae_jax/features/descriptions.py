"""The tokens and the example by which a report identifies a feature."""

import functools
import heapq
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Int

from sae_jax.features.examples import TopItemsHeap, build_context_spans, get_columns
from sae_jax.probing.encoded import EncodedBatch

TOP_ACTIVATION_COUNT, MAX_TOKEN_COUNT, MIN_TOKEN_FRACTION = 16, 5, 0.1
EXAMPLE_WINDOW = (12, 5)
"""Token counts before and after an example's peak."""


def find_top_tokens(
    batches: Iterable[EncodedBatch], sae_index: int, features: Sequence[int]
) -> list[list[str]]:
    """Return, per feature, the distinct tokens among its largest activations, in descending order."""
    heaps = [TopItemsHeap(TOP_ACTIVATION_COUNT) for _ in features]
    for batch in batches:
        columns = batch.codes[sae_index][:, list(features)].tocsc()
        for heap, start, stop in zip(heaps, columns.indptr, columns.indptr[1:], strict=False):
            get_piece = functools.partial(_get_piece, batch, columns.indices[start:stop])
            heap.push_candidates(columns.data[start:stop], get_piece)
    return [list(dict.fromkeys(heap.get_sorted_items()))[:MAX_TOKEN_COUNT] for heap in heaps]


def list_main_tokens(weights: Mapping[str, float]) -> list[str]:
    """Return the tokens of the largest `weights`, leaving out those that are small beside the first."""
    tokens = heapq.nlargest(MAX_TOKEN_COUNT, weights, weights.__getitem__)
    return tokens[:1] + [
        token for token in tokens[1:] if weights[token] > MIN_TOKEN_FRACTION * weights[tokens[0]]
    ]


def describe_features(
    batches: Iterable[EncodedBatch], sae_index: int, features: Sequence[int]
) -> list[dict[str, Any]]:
    """Return each feature's `tokens` and strongest `example`. `batches` is iterated twice."""
    maxima = np.zeros(len(features))
    examples: list[list[Any]] = [[] for _ in features]
    for batch in batches:
        for index, activations in enumerate(get_columns(batch.codes[sae_index], features)):
            if activations[peak := int(activations.argmax())] > maxima[index]:
                spans = build_context_spans(batch, activations, peak, EXAMPLE_WINDOW)
                maxima[index], examples[index] = activations[peak], list(map(list, spans))
    return [
        {"tokens": tokens, "example": example}
        for tokens, example in zip(find_top_tokens(batches, sae_index, features), examples, strict=True)
    ]


def _get_piece(batch: EncodedBatch, token_indices: Int[np.ndarray, " entries"], index: int) -> str:
    return batch.pieces[batch.display_tokens[token_indices[index]]]
