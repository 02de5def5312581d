"""Finds text that mostly repeats other text: edited, joined, or cut out of it.

A source is stored as hashes of adjacent windows, and a query is hashed at every offset (Marone and Van Durme
2023). That measures containment. The Jaccard similarity of a line and the page that holds it is near 0.
"""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Int, UInt64

SHORT_WINDOW, LONG_WINDOW = 24, 32
"""In bytes. Long sources take the long window, so that a large corpus does not match by common phrases."""
LONG_SOURCE_SIZE = 256
MIN_COPIED_FRACTION = 0.5
MIN_COPIED_SIZE = 16
MIN_TEMPLATE_COUNT, MAX_TEMPLATE_COUNT = 3, 16
"""A window is part of a template if a quarter of the queries have it, within these bounds on that count."""
FILTER_BITS = 22
_MULTIPLIERS = np.array(
    [0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB, 0xD6E8FEB86659FD93], np.uint64
)


class _TextBuffer:
    """Normalised texts in one buffer, with the hash of the window at every offset."""

    def __init__(self, texts: Sequence[str]) -> None:
        encoded = [" ".join(text.casefold().split()).encode() for text in texts]
        self.sizes = np.array([len(text) for text in encoded])
        self.starts = np.cumsum(self.sizes + 1) - self.sizes - 1
        # 0xFF is never in UTF-8, so a window that spans two texts matches nothing.
        buffer = b"\xff".join(encoded) + b"\xff" * (LONG_WINDOW + 1)
        self.length = len(buffer) - LONG_WINDOW
        words = np.ndarray(len(buffer) - 7, "<u8", buffer, strides=1) * _MULTIPLIERS[0]
        words ^= words >> np.uint64(29)
        terms = (words[8 * index :][: self.length] * factor for index, factor in enumerate(_MULTIPLIERS))
        short = next(terms) + next(terms) + next(terms)
        self.hashes = {SHORT_WINDOW: short, LONG_WINDOW: short + next(terms)}

    def mark_spans(
        self, starts: Int[np.ndarray, " spans"], sizes: Int[np.ndarray, " spans"]
    ) -> Bool[np.ndarray, " bytes"]:
        ends = np.zeros(self.length, np.int32)
        np.maximum.at(ends, starts, (starts + sizes).astype(np.int32))
        return np.maximum.accumulate(ends) > np.arange(self.length, dtype=np.int32)

    def count_by_text(self, mask: Bool[np.ndarray, " bytes"]) -> Int[np.ndarray, " texts"]:
        return np.add.reduceat(mask, self.starts, dtype=np.int64)


def hash_windows(texts: Sequence[str]) -> UInt64[np.ndarray, " windows"]:
    """Hash adjacent windows of each text. The last one is moved back to end with the text."""
    buffer = _TextBuffer(texts)
    window_sizes = np.where(buffer.sizes < LONG_SOURCE_SIZE, SHORT_WINDOW, LONG_WINDOW)
    counts = -(-buffer.sizes // window_sizes) * (buffer.sizes >= window_sizes)
    text_indices = np.repeat(np.arange(len(texts)), counts)
    ordinals = np.arange(len(text_indices)) - (np.cumsum(counts) - counts)[text_indices]
    sizes = window_sizes[text_indices]
    starts = buffer.starts[text_indices] + np.minimum(ordinals * sizes, buffer.sizes[text_indices] - sizes)
    return np.where(sizes == SHORT_WINDOW, *(hashes[starts] for hashes in buffer.hashes.values()))


def is_in_sorted(values: Int[np.ndarray, " values"], table: Int[np.ndarray, " table"]) -> np.ndarray:
    """Like `np.isin`, which would sort `table` again at every call."""
    return np.searchsorted(table, values, "right") > np.searchsorted(table, values)


class WindowIndex:
    def __init__(self, sorted_hashes: UInt64[np.ndarray, " windows"]) -> None:
        self._hashes, self._shift = sorted_hashes, np.uint64(64 - FILTER_BITS)
        # One table lookup rejects most offsets, at a tenth of a binary search's cost.
        self._has_prefix = np.zeros(2**FILTER_BITS, bool)
        self._has_prefix[sorted_hashes >> self._shift] = True

    def find_near_copies(self, texts: Sequence[str]) -> Bool[np.ndarray, " texts"]:
        """Mark the texts of which half is in the sources, not counting what many of `texts` share.

        `texts` must be distinct. A licence or a system prompt is then no evidence of copying.
        """
        buffer = _TextBuffer(texts)
        starts, sizes, hashes = self._match(buffer)
        windows = np.unique(hashes, return_inverse=True)[1]
        text_indices = np.searchsorted(buffer.starts, starts, "right") - 1
        text_counts = np.bincount(np.unique(windows * len(texts) + text_indices) // len(texts))
        is_template = text_counts[windows] >= np.clip(len(texts) // 4, MIN_TEMPLATE_COUNT, MAX_TEMPLATE_COUNT)
        template_sizes = buffer.count_by_text(buffer.mark_spans(starts[is_template], sizes[is_template]))
        copied_sizes = buffer.count_by_text(buffer.mark_spans(starts, sizes)) - template_sizes
        return copied_sizes >= np.maximum(
            MIN_COPIED_FRACTION * (buffer.sizes - template_sizes), MIN_COPIED_SIZE
        )

    def find_windows(self, texts: Sequence[str]) -> UInt64[np.ndarray, " matches"]:
        """Return the hashes of the sources' windows that occur in `texts`."""
        return self._match(_TextBuffer(texts))[2]

    def _match(self, buffer: _TextBuffer) -> tuple[np.ndarray, ...]:
        """Return the offset, size and hash of each of the buffer's windows that the sources have."""
        matches = []
        for size, hashes in buffer.hashes.items():
            starts = np.flatnonzero(self._has_prefix[(hashes >> self._shift).view(np.int64)])
            starts = starts[is_in_sorted(hashes[starts], self._hashes)]
            matches.append((starts, np.full(len(starts), size), hashes[starts]))
        return tuple(map(np.concatenate, zip(*matches, strict=True)))
