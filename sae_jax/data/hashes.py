"""Hashes of the data that one side of a split holds, so that the other side can leave its copies out."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Self

import numpy as np
import xxhash
from etils import epath
from jaxtyping import Bool, Float, UInt64

from sae_jax.data.near_copies import MAX_TEMPLATE_COUNT, WindowIndex, hash_windows, is_in_sorted
from sae_jax.data.passages import Passage, batch_passages, hash_document, split_documents
from sae_jax.runtime import files

ARRAY_FILES = {"documents": "seen_documents.bin", "windows": "seen_windows.bin", "rows": "seen_rows.bin"}
LEADING_ROWS_FILE = "seen_rows.json"
HASH_FILES = (*ARRAY_FILES.values(), LEADING_ROWS_FILE)
BATCH_LENGTH = 2**19
"""Characters compared at once."""

type Hashes = UInt64[np.ndarray, " hashes"]
_empty_hashes = functools.partial(np.empty, 0, "<u8")


@dataclasses.dataclass(frozen=True)
class DataHashes:
    """Each array is sorted."""

    documents: Hashes = dataclasses.field(default_factory=_empty_hashes)
    windows: Hashes = dataclasses.field(default_factory=_empty_hashes)
    rows: Hashes = dataclasses.field(default_factory=_empty_hashes)
    """Of stored activations."""
    leading_rows: Mapping[str, int] = dataclasses.field(default_factory=dict)
    """Formats 1 and 2 trained on the first rows of a .npy file, and stored their count by its fingerprint."""

    @classmethod
    def from_passages(cls, passages: Iterable[Passage]) -> Self:
        documents, windows = [_empty_hashes()], [_empty_hashes()]
        for batch in batch_passages(passages, BATCH_LENGTH):
            documents.append(np.array([passage.document_hash for passage in batch], "<u8"))
            windows.append(hash_windows([passage.text for passage in batch]))
        return cls(_merge(documents), _merge(windows))

    @classmethod
    def from_texts(cls, texts: Iterable[str]) -> Self:
        return cls.from_passages(split_documents(texts))

    @classmethod
    def from_rows(cls, row_hashes: Hashes) -> Self:
        """A row that recurs often, such as padding or a common first token, is no evidence of copying."""
        distinct, counts = np.unique(row_hashes, return_counts=True)
        return cls(rows=distinct[counts < MAX_TEMPLATE_COUNT])

    def __or__(self, other: DataHashes) -> DataHashes:
        arrays = {field: _merge([getattr(self, field), getattr(other, field)]) for field in ARRAY_FILES}
        leading_rows = sorted([*self.leading_rows.items(), *other.leading_rows.items()])
        return DataHashes(**arrays, leading_rows=dict(leading_rows))

    def find_windows_in(self, passages: Iterable[Passage]) -> DataHashes:
        """Return those of these windows that occur in `passages`, at any offset."""
        batches = batch_passages(passages, BATCH_LENGTH) if len(self.windows) else ()
        matches = [self._window_index.find_windows([passage.text for passage in batch]) for batch in batches]
        return DataHashes(windows=_merge([_empty_hashes(), *matches]))

    def has_documents(self, document_hashes: Sequence[int]) -> Bool[np.ndarray, " documents"]:
        return is_in_sorted(np.array(document_hashes, "<u8"), self.documents)

    def flag_copies(
        self, passages: Iterable[Passage], near_copies: bool, batch_length: int = BATCH_LENGTH
    ) -> Iterator[tuple[Passage, bool]]:
        """Yield each passage with whether it is a copy. It reads `batch_length` characters ahead."""
        for batch in batch_passages(passages, batch_length):
            is_copy = self.has_documents([passage.document_hash for passage in batch])
            if near_copies and len(self.windows):
                texts = list(dict.fromkeys(passage.text for passage in batch))
                copies = set(itertools.compress(texts, self._window_index.find_near_copies(texts)))
                is_copy |= [passage.text in copies for passage in batch]
            yield from zip(batch, is_copy.tolist(), strict=True)

    def find_copies(self, texts: Iterable[str], near_copies: bool) -> Bool[np.ndarray, " texts"]:
        passages = (Passage(text, hash_document(text)) for text in texts)
        return np.array([is_copy for _, is_copy in self.flag_copies(passages, near_copies)], bool)

    def save(self, directory: epath.Path) -> None:
        for field, name in ARRAY_FILES.items():
            files.write_bytes(directory / name, getattr(self, field).astype("<u8").tobytes())
        files.write_json(directory / LEADING_ROWS_FILE, dict(self.leading_rows))

    @classmethod
    def load(cls, directory: epath.Path) -> Self:
        """Formats 1 and 2 have fewer of the files, and a user may delete any."""
        arrays = {
            field: np.frombuffer(path.read_bytes(), "<u8")
            for field, name in ARRAY_FILES.items()
            if (path := directory / name).exists()
        }
        path = directory / LEADING_ROWS_FILE
        return cls(**arrays, leading_rows=files.read_json(path) if path.exists() else {})

    @functools.cached_property
    def _window_index(self) -> WindowIndex:
        return WindowIndex(self.windows)


def hash_rows(activations: Float[np.ndarray, "rows width"]) -> Hashes:
    rows = np.ascontiguousarray(activations, "<f4")
    return np.fromiter(map(xxhash.xxh3_64_intdigest, rows), "<u8", len(rows))


def _merge(arrays: Sequence[Hashes]) -> Hashes:
    # Several times faster than np.unique, which builds a hash table and then sorts.
    merged = np.sort(np.concatenate(arrays))
    return np.delete(merged, np.flatnonzero(merged[1:] == merged[:-1]))
