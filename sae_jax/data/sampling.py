"""Orders a corpus so that every prefix is a sample of the whole, in memory that its size does not affect."""

import bisect
import itertools
import math
import random
from collections.abc import Iterator

import numpy as np
from jaxtyping import Int

from sae_jax.config.schema import DataConfig
from sae_jax.data.corpora import Corpus
from sae_jax.data.documents import (
    can_seek,
    list_data_files,
    read_documents,
    read_file,
    read_file_ranges,
    read_file_sample,
)
from sae_jax.data.listing import get_format
from sae_jax.data.passages import Passage, PassageStore, split_documents
from sae_jax.runtime.progress import create_progress_bar

BLOCK_SIZE = 2**17
"""In bytes of text."""
FIRST_ROUND_BLOCK_COUNT = 256
"""About 8M tokens. A corpus up to this size is shuffled whole, whatever its files' layout."""
ROUND_GROWTH = 4
COMPRESSION_RATIO = 3
"""Assumed of gzip and Parquet. It affects how much a round reads, and no passage's probability."""


def iterate_strided_indices(count: int) -> Iterator[int]:
    """Permute `range(count)` in steps of the golden ratio, which spread every prefix evenly."""
    stride = next(step for step in itertools.count(round(0.618034 * count)) if math.gcd(step, count) == 1)
    return ((count // 3 + index * stride) % count for index in range(count))


class CorpusSample:
    """A corpus's passages in a fixed random order. Each iteration replays it from the start.

    The files are divided into blocks. A round reads blocks from all over the corpus and shuffles their
    passages on disk. The next round is read only if this one runs out.
    """

    def __init__(self, corpus: Corpus, config: DataConfig) -> None:
        self._corpus, self._config = corpus, config
        self._rounds: list[tuple[PassageStore, Int[np.ndarray, " passages"]]] = []
        self._paths = list_data_files(corpus, config)
        sizes = (
            path.stat().length
            * (COMPRESSION_RATIO if path.suffix.lower() == ".gz" or get_format(path) == "parquet" else 1)
            for path in self._paths
        )
        self._offsets = [0, *itertools.accumulate(sizes)]
        self._unread_blocks = iterate_strided_indices(-(-self._offsets[-1] // BLOCK_SIZE))

    def __iter__(self) -> Iterator[Passage]:
        if not self._corpus.paths:
            yield from split_documents(read_documents(self._corpus, self._config))
        for index in itertools.count():
            if index == len(self._rounds) and not self._read_round():
                return
            store, order = self._rounds[index]
            yield from store.read(order)

    def _read_round(self) -> bool:
        block_count = FIRST_ROUND_BLOCK_COUNT * ROUND_GROWTH ** len(self._rounds)
        blocks = sorted(itertools.islice(self._unread_blocks, block_count))
        if not blocks:
            return False
        store = PassageStore()
        with create_progress_bar("sampling", len(self._paths), "file") as bar:
            for file_index in range(len(self._paths)):
                for passage in self._read_blocks(file_index, blocks):
                    store.append(passage)
                bar.update()
        self._rounds.append((store, np.random.default_rng(len(self._rounds)).permutation(len(store))))
        return True

    def _read_blocks(self, file_index: int, blocks: list[int]) -> Iterator[Passage]:
        path, (start, end) = self._paths[file_index], self._offsets[file_index : file_index + 2]
        first, stop = start // BLOCK_SIZE, -(-end // BLOCK_SIZE)
        blocks = blocks[bisect.bisect_left(blocks, first) : bisect.bisect_left(blocks, stop)]
        if len(blocks) == stop - first:
            yield from split_documents(read_file(path, self._config))
        elif blocks and can_seek(path, self._config):
            ranges = [(block * BLOCK_SIZE - start, (block + 1) * BLOCK_SIZE - start) for block in blocks]
            yield from split_documents(read_file_ranges(path, self._config, ranges, end - start))
        elif blocks:
            # The whole file must be read, so each document is assigned to a random block.
            selected, generator = set(blocks), random.Random(file_index)

            def is_selected() -> bool:
                return (start + int(generator.random() * (end - start))) // BLOCK_SIZE in selected

            yield from split_documents(read_file_sample(path, self._config, is_selected))
