"""A vector for each token, kept on the device and read and written by index."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

MIN_CAPACITY = 1024


def round_up_to_power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def _get_capacity(token_count: int) -> int:
    return max(round_up_to_power_of_two(token_count), MIN_CAPACITY)


class TokenTable:
    """Its capacity is a power of two, so that tables of similar size share their compiled programs."""

    def __init__(self, token_count: int, width: int) -> None:
        self._values = jnp.zeros((_get_capacity(token_count), width))

    @classmethod
    def from_rows(cls, rows: Float[np.ndarray, "tokens width"]) -> TokenTable:
        table = cls.__new__(cls)
        table._values = jax.device_put(np.pad(rows, ((0, _get_capacity(len(rows)) - len(rows)), (0, 0))))
        return table

    def read(self, indices: Int[np.ndarray, "*shape"]) -> Float[Array, "*shape width"]:
        return _gather(self._values, indices)

    def write(
        self,
        indices: Int[np.ndarray, " tokens"],
        chunk: Float[Array, "rows context width"],
        cells: tuple[Int[np.ndarray, " tokens"], Int[np.ndarray, " tokens"]],
    ) -> None:
        """Copy the vectors at the rows and columns `cells` of `chunk` to `indices`."""
        cell_count, flat_cells = chunk.shape[0] * chunk.shape[1], np.ravel_multi_index(cells, chunk.shape[:2])
        # Texts with a common prefix share cells, so `indices` may be longer than `cell_count`.
        for start in range(0, len(indices), cell_count):
            part = slice(start, start + cell_count)
            padding = (0, cell_count - len(indices[part]))
            destinations = np.pad(indices[part], padding, constant_values=len(self._values))
            self._values = _scatter(self._values, destinations, chunk, np.pad(flat_cells[part], padding))


@jax.jit
def _gather(
    table: Float[Array, "capacity width"], indices: Int[Array, "*shape"]
) -> Float[Array, "*shape width"]:
    return table[indices]


@functools.partial(jax.jit, donate_argnums=0)
def _scatter(
    table: Float[Array, "capacity width"],
    destinations: Int[Array, " cells"],
    chunk: Float[Array, "rows context width"],
    cells: Int[Array, " cells"],
) -> Float[Array, "capacity width"]:
    return table.at[destinations].set(chunk.reshape(-1, chunk.shape[-1])[cells], mode="drop")
