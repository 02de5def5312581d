"""Groups token rows of similar length into left-padded batches, with few distinct shapes to compile."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

MIN_BUCKET_LENGTH = 32
"""Rows of up to this many tokens share one bucket: their padding costs less than a compilation."""


class Batch(NamedTuple):
    indices: Int[np.ndarray, " batch"]
    """Row indices. The last one repeats, so that all batches of a bucket have one shape."""
    row_count: int
    """The row count without those repeats."""
    padded_length: int

    def pad_rows(
        self, rows: Sequence[Sequence[int]]
    ) -> tuple[Int[np.ndarray, "batch tokens"], Bool[np.ndarray, "batch tokens"]]:
        """Select this batch from all `rows`. Return the left-padded tokens and the non-padding mask."""
        return pad_left([rows[index] for index in self.indices], self.padded_length)


def pad_left(
    rows: Sequence[Sequence[int]], length: int, padding_id: int = 0
) -> tuple[Int[np.ndarray, "batch tokens"], Bool[np.ndarray, "batch tokens"]]:
    mask = np.arange(length)[None] >= length - np.array([len(row) for row in rows])[:, None]
    tokens = np.full(mask.shape, padding_id, np.int32)
    tokens[mask] = np.concatenate(rows)
    return tokens, mask


def compute_padded_lengths(rows: Sequence[Sequence[int]], extra_length: int = 0) -> Int[np.ndarray, " rows"]:
    """Bucket `rows` by length, and return the maximum length in each row's bucket.

    Counting the `extra_length` tokens that will follow each row, padding at most doubles a row or extends it
    to MIN_BUCKET_LENGTH. So there is at most one bucket, and one compiled shape, per doubling.
    """
    lengths = np.array([len(row) for row in rows], int) + extra_length
    padded_lengths = np.zeros_like(lengths)
    while (is_pending := padded_lengths == 0).any():
        max_length = lengths[is_pending].max(initial=1)
        padded_lengths[is_pending & (max_length <= np.maximum(2 * lengths, MIN_BUCKET_LENGTH))] = max_length
    return padded_lengths - extra_length


def round_up_length(token_count: int, sizes_per_doubling: int = 1) -> int:
    """Return a padded length from a fixed geometric grid, which no other row can change."""
    step = math.ceil(sizes_per_doubling * math.log2(max(token_count, MIN_BUCKET_LENGTH)))
    return math.ceil(2 ** (step / sizes_per_doubling))


def plan_batches(
    padded_lengths: Int[np.ndarray, " rows"], get_batch_size: Callable[[int, int], int]
) -> Iterator[Batch]:
    """Split each bucket into batches of `get_batch_size(row_count, padded_length)` rows, at least 1."""
    for padded_length in np.unique(padded_lengths).tolist():
        bucket = np.flatnonzero(padded_lengths == padded_length)
        batch_size = max(get_batch_size(len(bucket), padded_length), 1)
        for start in range(0, len(bucket), batch_size):
            indices = bucket.take(range(start, start + batch_size), mode="clip")
            yield Batch(indices, min(batch_size, len(bucket) - start), padded_length)
