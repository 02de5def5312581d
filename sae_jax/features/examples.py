"""Examples of feature activations, collected batch by batch in fixed memory."""

import heapq
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import scipy.sparse
from jaxtyping import Float

from sae_jax.probing.encoded import EncodedBatch

TOP_EXAMPLE_COUNT, EXAMPLES_PER_BAND, BAND_COUNT, TOP_PAIR_COUNT = 10, 3, 4, 6
CONTEXT_WINDOW = (24, 12)
"""Token counts before and after an example's peak."""
HISTOGRAM_BIN_COUNT = 24

type Spans = list[tuple[str, float]]
"""Pieces of text, each with the feature's activation on it."""


class TopItemsHeap:
    """Keeps the `size` items of highest priority. An item is built only when it enters the heap."""

    def __init__(self, size: int) -> None:
        self._size, self._push_count = size, 0
        self._heap: list[tuple[float, int, Any]] = []

    def push_candidates(
        self, priorities: Float[np.ndarray, " items"], build_item: Callable[[int], Any]
    ) -> None:
        for index in np.argsort(-priorities, kind="stable")[: self._size].tolist():
            if len(self._heap) == self._size:
                if priorities[index] <= self._heap[0][0]:
                    return
                heapq.heappop(self._heap)
            self._push_count += 1
            heapq.heappush(self._heap, (float(priorities[index]), -self._push_count, build_item(index)))

    def get_sorted_items(self) -> list[Any]:
        return [item for *_, item in sorted(self._heap, reverse=True)]


class ExampleCollector:
    """One feature's strongest examples, random ones from each activation band, and its histogram."""

    def __init__(self, maximum: float, rng: np.random.Generator, top_count: int = TOP_EXAMPLE_COUNT) -> None:
        self._maximum, self._rng = maximum, rng
        self._top = TopItemsHeap(top_count)
        self._pairs = TopItemsHeap(TOP_PAIR_COUNT)
        self._bands = [TopItemsHeap(EXAMPLES_PER_BAND) for _ in range(BAND_COUNT)]
        self._histogram = np.zeros(HISTOGRAM_BIN_COUNT, int)

    def add(self, encoded: EncodedBatch, activations: Float[np.ndarray, " tokens"]) -> None:
        fired = np.flatnonzero(activations)
        self._histogram += np.histogram(activations[fired], HISTOGRAM_BIN_COUNT, (0, self._maximum or 1))[0]
        # One example per segment, at its strongest token.
        segments = np.cumsum(encoded.positions == 0)
        strongest_first = fired[np.argsort(-activations[fired], kind="stable")]
        peaks = strongest_first[np.unique(segments[strongest_first], return_index=True)[1]]

        def push_peaks(heap: TopItemsHeap, peaks: np.ndarray, priorities: np.ndarray) -> None:
            heap.push_candidates(
                priorities, lambda index: build_context_spans(encoded, activations, peaks[index])
            )

        push_peaks(self._top, peaks, activations[peaks])
        bands = np.minimum(
            (activations[peaks] * BAND_COUNT / (self._maximum or 1)).astype(int), BAND_COUNT - 1
        )
        for band, heap in enumerate(self._bands):
            push_peaks(heap, peaks[bands == band], self._rng.random((bands == band).sum()))

    def add_pairs(self, encoded: EncodedBatch, activations: Float[np.ndarray, " tokens"]) -> None:
        """Rank pairs by the sum of both peaks, so that pairs with one inactive side are included."""
        peaks = np.zeros(len(encoded.texts))
        np.maximum.at(peaks, encoded.text_indices, activations)
        pair_scores = peaks[::2] + peaks[1::2]
        pairs = np.flatnonzero(pair_scores)

        def build_pair_spans(index: int) -> list[Spans]:
            return [
                build_spans(
                    encoded, activations, np.flatnonzero(encoded.text_indices == 2 * pairs[index] + side)
                )
                for side in (0, 1)
            ]

        self._pairs.push_candidates(pair_scores[pairs], build_pair_spans)

    def to_json(self) -> dict[str, Any]:
        bands = [heap.get_sorted_items() for heap in reversed(self._bands)]
        return {
            "top": self._top.get_sorted_items(),
            "bands": bands,
            "pairs": self._pairs.get_sorted_items(),
            "histogram": self._histogram.tolist(),
        }


def find_top_examples(batches: Iterable[EncodedBatch], feature: int, count: int) -> list[Spans]:
    """Return the `count` strongest examples of a feature of the first SAE."""
    examples = ExampleCollector(0, np.random.default_rng(0), count)
    for batch in batches:
        examples.add(batch, get_columns(batch.codes[0], [feature])[0])
    return examples.to_json()["top"]


def build_context_spans(
    encoded: EncodedBatch,
    activations: Float[np.ndarray, " tokens"],
    peak: int,
    window: tuple[int, int] = CONTEXT_WINDOW,
) -> Spans:
    """Return the spans in `window` around the token at index `peak`, clipped to that token's segment."""
    tokens = np.arange(max(peak - window[0], 0), min(peak + window[1] + 1, len(activations)))
    is_same_segment = encoded.positions[tokens] - encoded.positions[peak] == tokens - peak
    return build_spans(encoded, activations, tokens[is_same_segment])


def build_spans(
    encoded: EncodedBatch, activations: Float[np.ndarray, " tokens"], tokens: np.ndarray
) -> Spans:
    """Build spans, with the maximum over a multi-token character. Adjacent inactive spans are merged."""
    tokens = tokens[encoded.positions[tokens] > 0]
    max_activations: dict[int, float] = {}
    for display_token, value in zip(
        encoded.display_tokens[tokens].tolist(), activations[tokens].tolist(), strict=True
    ):
        max_activations[display_token] = max(max_activations.get(display_token, 0), value)
    spans: Spans = []
    for token, value in max_activations.items():
        if spans and not value and not spans[-1][1]:
            spans[-1] = (spans[-1][0] + encoded.pieces[token], 0)
        else:
            spans.append((encoded.pieces[token], float(f"{value:.3g}")))
    return spans


def get_columns(
    codes: scipy.sparse.csr_array, features: Sequence[int]
) -> Float[np.ndarray, "features tokens"]:
    return codes[:, list(features)].T.toarray()
