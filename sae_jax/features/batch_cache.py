"""Encoded batches on disk, for a second pass after features have been selected."""

import pickle
from collections.abc import Iterable, Iterator

from sae_jax.probing.encoded import EncodedBatch
from sae_jax.runtime import files


class BatchDiskCache:
    """Stores the tokens and codes of each batch, without its activations."""

    def __init__(self, batches: Iterable[EncodedBatch] = ()) -> None:
        self._directory, self._batch_count = files.create_scratch_directory(), 0
        for batch in batches:
            self.add(batch)

    def add(self, batch: EncodedBatch) -> None:
        (self._directory / str(self._batch_count)).write_bytes(pickle.dumps(batch.drop_activations()))
        self._batch_count += 1

    def __iter__(self) -> Iterator[EncodedBatch]:
        return (
            pickle.loads((self._directory / str(index)).read_bytes()) for index in range(self._batch_count)
        )
