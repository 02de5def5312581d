"""Splits stored activations. Both sides are drawn from the whole file, and no row lies on both."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from etils import epath
from jaxtyping import Int

from sae_jax.data.budget import DEFAULT_TOKEN_COUNTS, allocate_tokens
from sae_jax.data.corpora import Corpus
from sae_jax.data.hashes import DataHashes, Hashes, hash_rows
from sae_jax.data.near_copies import is_in_sorted
from sae_jax.data.passages import Passage
from sae_jax.data.row_sources import load_row_sources
from sae_jax.data.rows import ROW_INDEX_DTYPE, Span, open_activations
from sae_jax.data.sampling import iterate_strided_indices
from sae_jax.data.split import BUCKET_COUNT, Split, SplitRequest, make_all_copies_error, select_held_out
from sae_jax.errors import UserError
from sae_jax.runtime import files

HELD_OUT_BLOCK_COUNT, TRAIN_BLOCK_COUNT = 64, 256
"""Held-out blocks are few and long, since a document may straddle a block's edge."""
MAX_BLOCK_SIZE = 4096
GAP_DIVISOR = 16
"""Training skips a held-out block's length divided by this, on each side of the block."""

type RowIndices = Int[np.ndarray, " rows"]


class _RowGroup(NamedTuple):
    indices: RowIndices
    passage: Passage | None = None


class _ActivationFile:
    def __init__(self, corpus: Corpus, training_hashes: DataHashes) -> None:
        self.corpus, self.path, self.fingerprint = corpus, str(corpus.paths[0]), corpus.compute_fingerprint()
        self.row_count, self.width = open_activations(self.path).shape
        self.sources = load_row_sources(corpus.paths[0], self.fingerprint)
        leading_rows = training_hashes.leading_rows
        self.first_row = leading_rows.get(corpus.compute_fingerprint(version=2), 0) if leading_rows else 0

    def iterate_blocks(self, block_size: int) -> Iterator[RowIndices]:
        starts = range(self.first_row, self.row_count, block_size)
        for index in iterate_strided_indices(len(starts)):
            yield np.arange(starts[index], min(starts[index] + block_size, self.row_count))


class _RowSelection:
    """Selects a file's rows on demand, skipping copies of the data in `excluded`."""

    def __init__(
        self, file: _ActivationFile, groups: Iterable[_RowGroup], excluded: DataHashes, limit: int
    ) -> None:
        self.file, self._groups, self._limit = file, iter(groups), limit
        # Prefer text hashes if both sides have them: distinct texts with a common prefix have equal rows.
        self._excluded_rows = excluded.rows[: 0 if file.sources and len(excluded.documents) else None]
        self._accepted: list[tuple[_RowGroup, Hashes]] = []
        self._accepted_count = self.row_count = self.copy_count = 0

    def select_rows(self, row_count: int) -> int:
        """Select up to `row_count` more rows, and return how many were selected."""
        target = min(self.row_count + row_count, self._limit)
        while self._accepted_count < target and (group := next(self._groups, None)):
            # Mapped for each group, so that its pages do not stay in this process's memory.
            hashes = hash_rows(open_activations(self.file.path)[group.indices])
            is_new = ~is_in_sorted(hashes, self._excluded_rows)
            self._accepted.append((group._replace(indices=group.indices[is_new]), hashes[is_new]))
            self._accepted_count += int(is_new.sum())
            self.copy_count += int((~is_new).sum())
        previous_count, self.row_count = self.row_count, min(target, self._accepted_count)
        return self.row_count - previous_count

    def drop_near_copies(self, training_hashes: DataHashes) -> None:
        copies = {passage for passage, is_copy in training_hashes.flag_copies(self.passages, True) if is_copy}
        if not copies:
            return
        is_copy = np.concatenate(
            [[group.passage in copies] * len(group.indices) for group, _ in self._accepted]
        )
        dropped_count = int(is_copy[: self.row_count].sum())
        if dropped_count == self.row_count:
            raise make_all_copies_error(self.file.corpus)
        self._accepted = [(group, hashes) for group, hashes in self._accepted if group.passage not in copies]
        self.row_count -= dropped_count
        self.copy_count += dropped_count

    @property
    def passages(self) -> list[Passage]:
        return [group.passage for group, _ in self._accepted if group.passage]

    @property
    def indices(self) -> RowIndices:
        parts = [group.indices for group, _ in self._accepted]
        return np.concatenate([np.empty(0, ROW_INDEX_DTYPE), *parts])[: self.row_count]

    @property
    def row_hashes(self) -> Hashes:
        return np.concatenate([np.empty(0, "<u8"), *(part for _, part in self._accepted)])[: self.row_count]

    def write_span(self, path: epath.Path, context: int) -> Span:
        path.write_bytes(self.indices.astype(ROW_INDEX_DTYPE).tobytes())
        return Span(self.file.corpus.name, self.file.path, 0, self.row_count, context, str(path))


def split_activations(request: SplitRequest) -> tuple[Split, DataHashes]:
    """Write each side's row indices into a scratch directory. Return the split and its training hashes."""
    return _ActivationSplitter(request).run()


class _ActivationSplitter:
    def __init__(self, request: SplitRequest) -> None:
        self._request, self._copy_count = request, 0
        open_file = functools.cache(lambda corpus: _ActivationFile(corpus, request.training_hashes))
        self._train_files = [open_file(corpus) for corpus in request.train]
        self._held_out_files = [open_file(corpus) for corpus in request.held_out or request.train]
        shapes = [(file.row_count, file.width) for file in (*self._train_files, *self._held_out_files)]
        if len({width for _, width in shapes}) > 1:
            raise UserError(f"the .npy files differ in width: {', '.join(map(str, dict.fromkeys(shapes)))}")

    def run(self) -> tuple[Split, DataHashes]:
        request, directory = self._request, files.create_scratch_directory()
        held_out = [self._select_held_out(file) for file in self._held_out_files]
        _allocate_rows(request.eval_token_count, "eval.tokens", held_out)
        held_out_hashes = _hash_selections(held_out)
        train = [self._select_training(file, held_out, held_out_hashes) for file in self._train_files]
        _allocate_rows(request.train_token_count, "train.tokens", train)
        if request.drop_near_copies:
            repeated_hashes = held_out_hashes.find_windows_in(_chain_passages(train))
            for selection in held_out:
                selection.drop_near_copies(repeated_hashes)
        train_spans, held_out_spans = (
            tuple(
                selection.write_span(directory / f"{side}_{index}_rows.bin", request.context)
                for index, selection in enumerate(selections)
                if selection.row_count
            )
            for side, selections in (("train", train), ("held_out", held_out))
        )
        copy_count = self._copy_count + sum(
            part.copy_count + part.file.first_row for part in train + held_out
        )
        return Split(train_spans, held_out_spans, copy_count), _hash_selections(train)

    def _select_held_out(self, file: _ActivationFile) -> _RowSelection:
        request, limit = self._request, file.row_count - file.first_row
        is_shared = any(other.fingerprint == file.fingerprint for other in self._train_files)
        if is_shared and request.eval_token_count is None:
            spare_count = limit - (request.train_token_count or 0)
            limit = min(limit // BUCKET_COUNT, spare_count) if spare_count > 0 else limit // BUCKET_COUNT
        groups: Iterable[_RowGroup]
        if file.sources is None:
            expected_count = min(request.eval_token_count or DEFAULT_TOKEN_COUNTS["eval.tokens"], limit)
            groups = map(
                _RowGroup, file.iterate_blocks(_get_block_size(expected_count, HELD_OUT_BLOCK_COUNT))
            )
        else:
            passages = select_held_out(file.sources, exhaustive=True) if is_shared else file.sources
            groups = self._drop_copies(file, passages, request.training_hashes, set())
        return _RowSelection(file, groups, request.training_hashes, limit)

    def _select_training(
        self, file: _ActivationFile, held_out: Sequence[_RowSelection], held_out_hashes: DataHashes
    ) -> _RowSelection:
        same_file = [selection for selection in held_out if selection.file.fingerprint == file.fingerprint]
        if file.sources is None:
            held_out_rows = np.sort(np.concatenate([np.empty(0, int), *(part.indices for part in same_file)]))
            groups = self._iterate_training_blocks(file, held_out_rows)
        else:
            held_out_passages = {passage for selection in same_file for passage in selection.passages}
            groups = self._drop_copies(file, file.sources, held_out_hashes, held_out_passages)
        return _RowSelection(file, groups, held_out_hashes, file.row_count)

    def _iterate_training_blocks(
        self, file: _ActivationFile, held_out_rows: RowIndices
    ) -> Iterator[_RowGroup]:
        """The gaps beside the held-out blocks come last, and only if train.tokens asks for them."""
        token_count = self._request.train_token_count
        expected_count = min(token_count or DEFAULT_TOKEN_COUNTS["train.tokens"], file.row_count)
        gap, gap_groups = _get_block_size(len(held_out_rows), HELD_OUT_BLOCK_COUNT) // GAP_DIVISOR, []
        for block in file.iterate_blocks(_get_block_size(expected_count, TRAIN_BLOCK_COUNT)):
            is_near = np.searchsorted(held_out_rows, block + gap, "right") > np.searchsorted(
                held_out_rows, block - gap
            )
            gap_groups.append(_RowGroup(block[is_near & ~is_in_sorted(block, held_out_rows)]))
            yield _RowGroup(block[~is_near])
        if token_count is not None:
            yield from gap_groups

    def _drop_copies(
        self, file: _ActivationFile, passages: Iterable[Passage], hashes: DataHashes, skipped: set[Passage]
    ) -> Iterator[_RowGroup]:
        assert file.sources is not None
        for passage, is_copy in hashes.flag_copies(passages, self._request.drop_near_copies):
            if not is_copy:
                yield _RowGroup(file.sources[passage], passage)
            elif passage not in skipped:
                self._copy_count += len(file.sources[passage])


def hash_span(span: Span) -> DataHashes:
    """Hash the rows of a span that format 1 or 2 stored, which are contiguous."""
    starts = range(span.start, span.start + span.token_count, MAX_BLOCK_SIZE)
    blocks = (
        open_activations(span.path)[start : min(start + MAX_BLOCK_SIZE, starts.stop)] for start in starts
    )
    return DataHashes.from_rows(np.concatenate([hash_rows(block) for block in blocks]))


def _get_block_size(row_count: int, block_count: int) -> int:
    return min(max(row_count // block_count, 1), MAX_BLOCK_SIZE)


def _allocate_rows(row_count: int | None, key: str, selections: Sequence[_RowSelection]) -> None:
    corpora = [selection.file.corpus for selection in selections]
    counts = allocate_tokens(row_count, key, corpora, [selection.select_rows for selection in selections])
    for selection, count in zip(selections, counts, strict=True):
        selection.row_count = count


def _chain_passages(selections: Sequence[_RowSelection]) -> Iterator[Passage]:
    return itertools.chain.from_iterable(selection.passages for selection in selections)


def _hash_selections(selections: Sequence[_RowSelection]) -> DataHashes:
    text_hashes = DataHashes.from_passages(_chain_passages(selections))
    row_hashes = np.concatenate([np.empty(0, "<u8"), *(selection.row_hashes for selection in selections)])
    return dataclasses.replace(text_hashes, rows=DataHashes.from_rows(row_hashes).rows)
