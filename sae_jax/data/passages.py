"""The unit in which text is sampled, compared and tokenised: a document, or a part of a long one."""

import array
import hashlib
import mmap
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from sae_jax.runtime import files

MAX_PASSAGE_LENGTH = 2**16
"""In characters. It bounds the tokenizer's memory, and keeps one long book from filling a sample."""
HASH_SIZE = 8


class Passage(NamedTuple):
    text: str
    document_hash: int
    """Of the whole document, so that all its passages stay on one side of a split."""


def hash_document(document: str) -> int:
    """Equal for documents that differ only in white space."""
    words = " ".join(document.split()).encode()
    return int.from_bytes(hashlib.blake2b(words, digest_size=HASH_SIZE).digest(), "little")


def split_documents(documents: Iterable[str]) -> Iterator[Passage]:
    """Cut each long document before a space where there is one, since tokenizers cut there too."""
    for document in documents:
        start, document_hash = 0, hash_document(document)
        while len(document) - start > MAX_PASSAGE_LENGTH:
            space = document.rfind(" ", start + 1, start + MAX_PASSAGE_LENGTH)
            end = space if space > 0 else start + MAX_PASSAGE_LENGTH
            yield Passage(document[start:end], document_hash)
            start = end
        yield Passage(document[start:], document_hash)


def batch_passages(passages: Iterable[Passage], batch_length: int) -> Iterator[list[Passage]]:
    """Yield batches of at least `batch_length` characters, and then the remainder. It never reads ahead."""
    batch, length = [], 0
    for passage in passages:
        batch.append(passage)
        length += len(passage.text)
        if length >= batch_length:
            yield batch
            batch, length = [], 0
    if batch:
        yield batch


class PassageStore:
    """An append-only list of passages in a temporary file."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(dir=files.get_scratch_root())  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._offsets = array.array("q", [0])

    def append(self, passage: Passage) -> None:
        record = passage.document_hash.to_bytes(HASH_SIZE) + passage.text.encode()
        self._offsets.append(self._offsets[-1] + self._file.write(record))

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def read(self, indices: Iterable[int]) -> Iterator[Passage]:
        if not len(self):
            return
        self._file.flush()
        with mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            for index in indices:
                record = content[self._offsets[index] : self._offsets[index + 1]]
                yield Passage(record[HASH_SIZE:].decode(), int.from_bytes(record[:HASH_SIZE]))

    def __iter__(self) -> Iterator[Passage]:
        return self.read(range(len(self)))
