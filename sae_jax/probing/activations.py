"""Activations for a chunk of rows, from a model or from a .npy file."""

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Bool, Float

from sae_jax.data.rows import RowBatch, Span, prefetch_batches, shuffle_rows
from sae_jax.models.decoder import Decoder, Stream
from sae_jax.models.hooks import Record, Site
from sae_jax.probing.mask import compute_text_mask, measure_max_norm
from sae_jax.runtime import hosts
from sae_jax.runtime.execution import ExecutionConfig, get_execution_config
from sae_jax.runtime.sharding import ALL, map_over_devices, shard_arrays

NORM_TOKEN_COUNT = 1024


class Activations(NamedTuple):
    values: Float[Array, "sites *rows context width"]
    is_usable: Bool[Array, "*rows context"]
    """The mask before the per-site outlier filter."""


ACTIVATION_SPECS = Activations(P(None, ALL), P(ALL))  # type: ignore[arg-type]


def add_entry_sites(sites: Iterable[Site]) -> tuple[Site, ...]:
    """Return the sites and their entry sites, without duplicates."""
    return tuple(dict.fromkeys(required_site for site in sites for required_site in (site, site.entry)))


class Reader(struct.PyTreeNode):
    """Runs a model over rows of tokens. Without a decoder, the rows are activations already."""

    decoder: Decoder | None = None
    sites: tuple[Site, ...] = struct.field(pytree_node=False, default=())
    bos: int = struct.field(pytree_node=False, default=0)

    def get_site_index(self, site: Site) -> int:
        """Return the index of `site` in `Activations.values`. Stored activations have only index 0."""
        return 0 if self.decoder is None else self.sites.index(site)

    def get_specs(self) -> Self:
        return self.replace(decoder=self.decoder and self.decoder.get_specs())

    def run(self, rows: RowBatch, stop: int | None) -> tuple[Activations, Stream | None]:
        """Record all sites in one forward pass, which ends before block `stop` (None runs every block)."""
        content, is_valid = jnp.asarray(rows.content), jnp.asarray(rows.is_valid)
        if self.decoder is None:
            return Activations(content[None], is_valid), None
        record = Record.of(self.decoder.architecture, self.sites, content.shape)
        stream, (record,) = self.decoder.run(self.decoder.embed(content, is_valid), (record,), stop=stop)
        return Activations(record.values, compute_text_mask(rows, self.bos)), stream


@functools.partial(jax.jit, static_argnames="mesh")
def read_activations(reader: Reader, rows: RowBatch, mesh: Mesh) -> Activations:
    def run_shard(reader: Reader, rows: RowBatch) -> Activations:
        return reader.run(rows, stop=max((site.layer for site in reader.sites), default=0) + 1)[0]

    return map_over_devices(run_shard, mesh, (reader.get_specs(), P(ALL)), ACTIVATION_SPECS)(reader, rows)


def read_token_activations(
    reader: Reader, tokens: list[int], mesh: Mesh
) -> Float[np.ndarray, "sites tokens width"]:
    """Return the activations of `tokens`, without the leading BOS."""
    content = np.tile(np.array(tokens, np.int32), (mesh.size, 1))
    rows = shard_arrays(RowBatch(content, np.ones(content.shape, bool)), P(ALL), mesh)
    return hosts.fetch_arrays(read_activations(reader, rows, mesh).values)[:, 0, 1:]


def measure_max_norms(reader: Reader, spans: Sequence[Span], mesh: Mesh) -> list[float]:
    """The token mask's threshold at each site, from a few rows that are the same on any mesh."""
    dataset = shuffle_rows(spans, seed=0)[: max(NORM_TOKEN_COUNT // spans[0].context, 1)]
    chunk_row_count = get_chunk_row_count(spans[0].context, len(dataset), mesh)
    chunks = [
        hosts.fetch_arrays(read_activations(reader, rows, mesh))
        for rows in prefetch_batches(dataset, chunk_row_count, mesh)
    ]
    return [
        measure_max_norm(site_activations)
        for site_activations in np.concatenate([values[:, is_usable] for values, is_usable in chunks], axis=1)
    ]


def get_chunk_token_count() -> int:
    return get_execution_config().chunk_token_count


def get_chunk_row_count(
    context: int, row_count: int, mesh: Mesh, execution: ExecutionConfig | None = None
) -> int:
    """Return the rows per forward pass over all devices, capped by `row_count` rounded up to the mesh."""
    chunk_token_count = (execution or get_execution_config()).chunk_token_count
    return mesh.size * max(min(chunk_token_count // context, -(-row_count // mesh.size)), 1)
