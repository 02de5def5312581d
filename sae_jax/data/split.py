"""A division of the data into what is trained on and what is held out."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

from sae_jax.data.corpora import Corpus
from sae_jax.data.hashes import DataHashes
from sae_jax.data.passages import Passage
from sae_jax.data.rows import Span
from sae_jax.errors import UserError
from sae_jax.runtime.schemas import Schema, StoredKey

TOKEN_DIRECTORY = "token_rows"
"""In a run's directory: its tokenised text, and the hashes of its training data."""
BUCKET_COUNT = 8
"""Documents are hashed into buckets, and the first bucket is held out first."""
SPLIT_SCHEMA = Schema(
    "the split in config.json",
    {"train": StoredKey("train"), "held_out": StoredKey("held_out"), "overlap": StoredKey("overlap_count")},
)
SPAN_SCHEMA = Schema(
    "a corpus of the split in config.json",
    {
        "corpus": StoredKey("corpus"),
        "path": StoredKey("path"),
        "start": StoredKey("start"),
        "tokens": StoredKey("token_count"),
        "context": StoredKey("context"),
        "indices_path": StoredKey("indices_path", since_version=3),
    },
)


@dataclasses.dataclass(frozen=True)
class Split:
    train: tuple[Span, ...]
    held_out: tuple[Span, ...]
    overlap_count: int = 0
    """Documents, or stored rows, that were left out of one side because the other has them."""

    def to_json(self) -> dict[str, Any]:
        record = SPLIT_SCHEMA.write(self)
        return record | {side: [*map(SPAN_SCHEMA.write, record[side])] for side in ("train", "held_out")}

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Self:
        fields = SPLIT_SCHEMA.read(record)
        for side in ("train", "held_out"):
            fields[side] = tuple(Span(**SPAN_SCHEMA.read(span)) for span in fields[side])
        return cls(**fields)

    def map_spans(self, function: Callable[[Span], Span]) -> Split:
        return Split(
            tuple(map(function, self.train)), tuple(map(function, self.held_out)), self.overlap_count
        )


@dataclasses.dataclass(frozen=True)
class SplitRequest:
    """A count of None takes the default, or all that there is if that is less."""

    train: Sequence[Corpus]
    held_out: Sequence[Corpus]
    """Empty when part of `train` is to be held out."""
    train_token_count: int | None
    eval_token_count: int | None
    context: int
    training_hashes: DataHashes = dataclasses.field(default_factory=DataHashes)
    """Of what an existing SAE was trained on."""
    drop_near_copies: bool = True


def count_tokens(spans: Iterable[Span]) -> int:
    return sum(span.token_count for span in spans)


def select_held_out(passages: Iterable[Passage], exhaustive: bool) -> Iterator[Passage]:
    """Yield the first bucket that has documents, and then the others if `exhaustive`.

    `passages` is iterated once per bucket. The choice depends on neither the seed nor the training budget.
    """
    for bucket in range(BUCKET_COUNT):
        is_empty = True
        for passage in passages:
            if passage.document_hash % BUCKET_COUNT == bucket:
                is_empty = False
                yield passage
        if not is_empty and not exhaustive:
            return


def make_all_copies_error(corpus: Corpus) -> UserError:
    return UserError(
        f"all that is held out of {corpus.address} is a near copy of training text: give other "
        "data.held_out, or set data.drop_near_copies=false if the documents only share a template"
    )
