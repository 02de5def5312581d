"""Packs short texts into fixed-shape rows, so that two compilations serve all lengths.

Texts in one row share the cells of their common prefix.
"""

import itertools
import os
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from sae_jax.runtime.execution import get_execution_config

type PerToken = Int[np.ndarray, " tokens"]


class PackedChunk(NamedTuple):
    tokens: Int[np.ndarray, "rows context"]
    """The table index of the token in each cell. Padding repeats index 0, a BOS."""
    covered: slice
    """The range of table indices that this chunk computes."""
    cells: tuple[Int[np.ndarray, " covered"], Int[np.ndarray, " covered"]]
    """The row and column of each token in `covered`."""


def sort_by_prefix(ids: PerToken, positions: PerToken) -> tuple[PerToken, Int[np.ndarray, " segments"]]:
    """Return the token order that sorts the segments, and each one's common prefix with the previous."""
    bounds = [*np.flatnonzero(positions == 0).tolist(), len(ids)]
    segments = sorted((ids[start:end].tolist(), start) for start, end in itertools.pairwise(bounds))
    texts: list[list[int]] = [[], *(text for text, _ in segments)]
    prefix_lengths = [len(os.path.commonprefix(pair)) for pair in itertools.pairwise(texts)]
    return np.concatenate([start + np.arange(len(text)) for text, start in segments]), np.array(
        prefix_lengths
    )


def pack_segments(
    positions: PerToken,
    prefix_lengths: Int[np.ndarray, " segments"],
    context: int,
    chunk_token_count: int | None = None,
) -> Iterator[PackedChunk]:
    """Pack segments into chunks. A segment runs from one position 0 to the next, and is never split.

    `prefix_lengths` gives the length of each segment's common prefix with the previous segment.
    """
    row_count = max((chunk_token_count or get_execution_config().chunk_token_count) // context, 1)
    starts, packer = np.flatnonzero(positions == 0).tolist(), _RowPacker(0, context, row_count)
    lengths = np.diff(starts, append=len(positions)).tolist()
    for start, length, prefix_length in zip(starts, lengths, prefix_lengths.tolist(), strict=True):
        if not packer.add_segment(start, length, prefix_length):
            yield packer.build_chunk(start)
            packer = _RowPacker(start, context, row_count)
            packer.add_segment(start, length, prefix_length)
    if starts:
        yield packer.build_chunk(len(positions))


class _RowPacker:
    def __init__(self, first_token: int, context: int, row_count: int) -> None:
        self._first_token, self._context, self._tokens = (
            first_token,
            context,
            np.zeros((row_count, context), int),
        )
        self._used_counts, self._segment_cells = np.zeros(row_count, int), [np.empty(0, int)]
        # Per row: the cells of its latest segment, and how many of them the next segment can reuse.
        self._latest_cells, self._reusable_counts = [np.empty(0, int)] * row_count, np.zeros(row_count, int)

    def add_segment(self, start: int, length: int, prefix_length: int) -> bool:
        """Add the segment to the row with the longest reusable prefix. Return False if it fits in no row."""
        self._reusable_counts = np.minimum(self._reusable_counts, prefix_length)
        fits = self._used_counts + length - self._reusable_counts <= self._context
        row = np.argmax(np.where(fits, self._reusable_counts, -1))
        if fits[row]:
            reused_count = self._reusable_counts[row]
            new_cells = row * self._context + self._used_counts[row] + np.arange(length - reused_count)
            self._tokens.flat[new_cells] = np.arange(start + reused_count, start + length)
            self._latest_cells[row], self._reusable_counts[row] = (
                np.concatenate([self._latest_cells[row][:reused_count], new_cells]),
                length,
            )
            self._used_counts[row] += len(new_cells)
            self._segment_cells.append(self._latest_cells[row])
        return bool(fits[row])

    def build_chunk(self, end: int) -> PackedChunk:
        cells = np.divmod(np.concatenate(self._segment_cells), self._context)
        # A second, smaller shape speeds up short inputs, at the cost of one more compilation.
        small_row_count = max(len(self._used_counts) // 4, 1)
        return PackedChunk(
            self._tokens if self._used_counts[small_row_count:].any() else self._tokens[:small_row_count],
            slice(self._first_token, end),
            cells,
        )
