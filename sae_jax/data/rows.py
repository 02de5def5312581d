"""Fixed rows on disk, of tokens or of activations, and the Grain pipeline over them."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, SupportsIndex

import jax
import numpy as np
from etils import epy
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import ArrayLike, Bool, Int, Shaped

from sae_jax.errors import UserError, get_first_line
from sae_jax.runtime.files import get_local_copy
from sae_jax.runtime.sharding import ALL

if TYPE_CHECKING:
    import grain
else:
    # Studies of a text file never need it, and it is slow to import.
    with epy.lazy_imports():
        import grain

TOKEN_DTYPE, ROW_INDEX_DTYPE = np.dtype("<i4"), np.dtype("<i8")
PREFETCHED_BATCH_COUNT = 2


class RowBatch(NamedTuple):
    content: Shaped[ArrayLike, "..."]
    """Token ids, shaped like `is_valid`, or an activation for each of those tokens."""
    is_valid: Bool[ArrayLike, "*rows context"]
    """False on the padding after a span's last token."""


@dataclasses.dataclass(frozen=True)
class Span:
    """The part of one corpus that is used for training, or held out: a Grain source of rows."""

    corpus: str
    path: str
    start: int
    token_count: int
    context: int
    indices_path: str | None = None
    """A file of the .npy file's row indices, into which `start` counts. Formats 1 and 2 have none."""

    @property
    def holds_activations(self) -> bool:
        return self.path.lower().endswith(".npy")

    def __len__(self) -> int:
        return -(-self.token_count // self.context)

    def __getitem__(self, index: SupportsIndex) -> RowBatch:
        start_index = self.start + int(index) * self.context
        values = self._map_tokens(start_index, min(self.context, self.start + self.token_count - start_index))
        content = np.zeros((self.context, *values.shape[1:]), np.float32 if values.ndim == 2 else np.int32)
        content[: len(values)] = values
        if not np.isfinite(content).all():
            row = self._get_row_indices(start_index, len(values))[np.argwhere(~np.isfinite(content))[0, 0]]
            raise UserError(f"row {row} of {self.path} holds NaN or infinite values")
        return RowBatch(content, np.arange(self.context) < len(values))

    def map_run_files(self, function: Callable[[str], str]) -> Span:
        """Apply `function` to the path of this span's file inside the run, never to a .npy path."""
        if not self.holds_activations:
            return dataclasses.replace(self, path=function(self.path))
        return dataclasses.replace(self, indices_path=self.indices_path and function(self.indices_path))

    def read_bos(self) -> int:
        """Return the BOS that these rows of tokens were written with."""
        return int(self._map_tokens(self.start, 1)[0])

    def _get_row_indices(self, start_index: int, count: int) -> Int[np.ndarray, " count"]:
        if self.indices_path is None:
            return np.arange(start_index, start_index + count)
        return np.fromfile(
            get_local_copy(self.indices_path),
            ROW_INDEX_DTYPE,
            count,
            offset=start_index * ROW_INDEX_DTYPE.itemsize,
        )

    def _map_tokens(self, start_index: int, count: int) -> Shaped[np.ndarray, "count ..."]:
        # Mapped anew for each row, so that pages already read do not stay in this process's memory.
        if self.holds_activations:
            return open_activations(self.path)[self._get_row_indices(start_index, count)]
        return np.memmap(
            get_local_copy(self.path),
            TOKEN_DTYPE,
            "r",
            offset=start_index * TOKEN_DTYPE.itemsize,
            shape=count,
        )


def open_activations(path: str) -> np.memmap:
    try:
        array = np.lib.format.open_memmap(get_local_copy(path), mode="r")
    except (ValueError, EOFError) as error:
        raise UserError(f"{path} is not a whole, uncompressed .npy array: {get_first_line(error)}") from error
    if array.ndim != 2 or array.dtype.kind != "f" or not array.size:
        raise UserError(
            f"{path} holds {array.dtype} of shape {array.shape}, not floats of shape [tokens, width]"
        )
    return array


def concatenate_rows(spans: Sequence[Span]) -> grain.MapDataset:
    return grain.MapDataset.concatenate([grain.MapDataset.source(span) for span in spans])


def shuffle_rows(spans: Sequence[Span], seed: int) -> grain.MapDataset:
    """Every row once, in an order that depends on the seed alone. The spans' sizes carry the weights."""
    return concatenate_rows(spans).shuffle(seed)


def interleave_rows(spans: Sequence[Span]) -> grain.MapDataset:
    """Each corpus in its own order, and all of them in proportion throughout."""
    return reorder_rows(concatenate_rows(spans), compute_interleaved_order(spans))


def compute_interleaved_order(spans: Sequence[Span]) -> Int[np.ndarray, " rows"]:
    progress = np.concatenate([(np.arange(len(span)) + 0.5) / len(span) for span in spans])
    return np.argsort(progress, kind="stable")


def reorder_rows(rows: grain.MapDataset, order: Int[np.ndarray, " rows"]) -> grain.MapDataset:
    return grain.MapDataset.source(order).map(lambda index: rows[int(index)])


def prefetch_batches(
    dataset: grain.MapDataset, row_count: int, mesh: Mesh, blocks: Iterable[range] | None = None
) -> Iterator[RowBatch]:
    """Yield batches of `row_count` rows sharded over `mesh`, which a Grain thread loads ahead of their use.

    `blocks` are the ranges of rows to read, by default all. The last batch of each block is padded.
    """
    row_ranges = [
        block[start : start + row_count]
        for block in ([range(len(dataset))] if blocks is None else blocks)
        for start in range(0, len(block), row_count)
    ]
    batches = grain.MapDataset.source(row_ranges).map(
        lambda rows: _load_batch(dataset, rows, row_count, mesh)
    )
    options = grain.ReadOptions(num_threads=1, prefetch_buffer_size=PREFETCHED_BATCH_COUNT)
    return iter(batches.to_iter_dataset(options))


def _load_batch(dataset: grain.MapDataset, rows: range, row_count: int, mesh: Mesh) -> RowBatch:
    """Each host reads only the rows of its own shards."""
    padding_row = RowBatch(*(np.zeros_like(part) for part in dataset[0]))
    get_row = functools.cache(lambda index: dataset[rows[index]] if index < len(rows) else padding_row)

    def load_field(field: int) -> jax.Array:
        def load_shard(index: Any) -> np.ndarray:
            return np.stack([get_row(row_index)[field] for row_index in range(row_count)[index[0]]])

        return jax.make_array_from_callback(
            (row_count, *np.shape(padding_row[field])), NamedSharding(mesh, P(ALL)), load_shard
        )

    return RowBatch(load_field(0), load_field(1))
