"""The shuffle buffer between the model and the SAEs.

The rows are divided into blocks. One block's activations stay on the devices for all passes over it. A step's
token indices are a pure function of the seed and the step, so a resumed run recomputes its block, on any
mesh, and no shuffle state is stored.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Bool, Float, Int

from sae_jax.data.rows import RowBatch
from sae_jax.probing.activations import Reader, read_activations
from sae_jax.runtime.hardware import DETERMINISTIC_OPTIONS
from sae_jax.runtime.sharding import ALL, DATA, MODEL, all_reduce_sum, map_over_devices

NO_TOKEN = -1


@dataclasses.dataclass(frozen=True)
class ShuffleSchedule:
    row_count: int
    context: int
    batch_size: int
    pass_count: int
    block_token_count: int
    seed: int

    @property
    def block_count(self) -> int:
        return min(
            -(-self.row_count * self.context // max(self.block_token_count, self.batch_size)), self.row_count
        )

    @property
    def block_row_count(self) -> int:
        """The largest block's row count. Blocks differ by at most one row, and have equal step counts."""
        return -(-self.row_count // self.block_count)

    @property
    def steps_per_pass(self) -> int:
        return -(-self.block_row_count * self.context // self.batch_size)

    @property
    def steps_per_block(self) -> int:
        return self.pass_count * self.steps_per_pass

    @property
    def step_count(self) -> int:
        return self.block_count * self.steps_per_block

    def get_row_indices(self, block: int) -> range:
        return range(
            -(-block * self.row_count // self.block_count),
            -(-(block + 1) * self.row_count // self.block_count),
        )

    def get_token_indices(self, step: int) -> Int[np.ndarray, " batch"]:
        """Return indices into the step's block. A pass's batches are balanced, and padded with NO_TOKEN."""
        block, step_in_block = divmod(step, self.steps_per_block)
        pass_index, step_in_pass = divmod(step_in_block, self.steps_per_pass)
        order = _compute_permutation(
            len(self.get_row_indices(block)) * self.context, self.seed, block, pass_index
        )
        tokens = order[step_in_pass :: self.steps_per_pass]
        return np.pad(tokens, (0, self.batch_size - len(tokens)), constant_values=NO_TOKEN)


@functools.lru_cache(maxsize=2)
def _compute_permutation(token_count: int, *seeds: int) -> Int[np.ndarray, " tokens"]:
    return np.random.default_rng(seeds).permutation(token_count).astype(np.int32)


class ShuffleBuffer(NamedTuple):
    """A block's activations, each on the device that computed it."""

    values: Float[Array, "sites chunks tokens width"]
    is_usable: Bool[Array, "chunks tokens"]


BUFFER_SPECS = ShuffleBuffer(P(None, None, ALL), P(None, ALL))  # type: ignore[arg-type]


def get_buffer_shapes(
    schedule: ShuffleSchedule, site_count: int, chunk_row_count: int, width: int, mesh: Mesh
) -> ShuffleBuffer:
    shape = (-(-schedule.block_row_count // chunk_row_count), chunk_row_count * schedule.context)
    values, is_usable = (NamedSharding(mesh, spec) for spec in BUFFER_SPECS)  # type: ignore[arg-type]
    return ShuffleBuffer(
        jax.ShapeDtypeStruct((site_count, *shape, width), jnp.float32, sharding=values),  # type: ignore[arg-type]
        jax.ShapeDtypeStruct(shape, bool, sharding=is_usable),  # type: ignore[arg-type]
    )


@jax.jit(static_argnames="mesh", donate_argnames="buffer", compiler_options=DETERMINISTIC_OPTIONS)
def fill_buffer(
    buffer: ShuffleBuffer, chunk: Int[Array, ""] | int, reader: Reader, rows: RowBatch, mesh: Mesh
) -> tuple[ShuffleBuffer, Bool[Array, "rows context"]]:
    """Also return the chunk's `is_usable`, on which the host can wait after the buffer is donated again."""

    def store(buffer: ShuffleBuffer, chunk: Int[Array, ""], values: Array, is_usable: Array) -> ShuffleBuffer:
        tokens = values.reshape(len(values), -1, values.shape[-1])
        return ShuffleBuffer(
            buffer.values.at[:, chunk].set(tokens), buffer.is_usable.at[chunk].set(is_usable.ravel())
        )

    specs = (BUFFER_SPECS, P(), P(None, ALL), P(ALL))
    values, is_usable = read_activations(reader, rows, mesh)
    return map_over_devices(store, mesh, specs, BUFFER_SPECS)(buffer, chunk, values, is_usable), is_usable


def sample_batch(
    buffer: ShuffleBuffer, site_indices: Sequence[Int[Array, ""]], tokens: Int[Array, " batch"]
) -> tuple[list[Float[Array, "shard width"]], Bool[Array, " shard"]]:
    """On each device, return its data shard of a batch: the same tokens' activations at each site."""
    local_token_count = buffer.is_usable.shape[1]
    chunk, index_in_chunk = jnp.divmod(tokens, local_token_count * jax.lax.axis_size(ALL))
    owner, index = jnp.divmod(index_in_chunk, local_token_count)
    is_local = (tokens != NO_TOKEN) & (owner == jax.lax.axis_index(ALL)) & buffer.is_usable[chunk, index]
    values = [jnp.where(is_local[:, None], buffer.values[site, chunk, index], 0) for site in site_indices]
    # Every token has one owner, so these sums are exact.
    shard = jax.lax.psum_scatter((values, is_local.astype(jnp.int32)), DATA, tiled=True)
    activations, is_usable = all_reduce_sum(shard, MODEL)
    return activations, is_usable > 0


@jax.jit(static_argnames="mesh")
def sample_unsharded_batch(
    buffer: ShuffleBuffer, site_indices: Sequence[int], tokens: Int[Array, " batch"], mesh: Mesh
) -> tuple[list[Float[Array, "batch width"]], Bool[Array, " batch"]]:
    return map_over_devices(sample_batch, mesh, (BUFFER_SPECS, P(), P()), P(DATA))(
        buffer, site_indices, tokens
    )
