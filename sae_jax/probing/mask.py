"""The one token mask of training, evaluation and splicing."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from sae_jax.data.rows import RowBatch

OUTLIER_FACTOR = 10
"""A token is dropped when its norm is above this many times the median."""


def compute_text_mask(rows: RowBatch, bos: int) -> Bool[Array, "rows context"]:
    """Neither padding nor BOS. Rows start with BOS, so this drops position 0, whose norm is huge."""
    return jnp.asarray(rows.is_valid) & (rows.content != bos)


def compute_token_mask(
    x: Float[Array, "*tokens width"], is_usable: Bool[Array, "*tokens"], max_norm: Float[Array, ""] | float
) -> Bool[Array, "*tokens"]:
    """Mask out norms above `max_norm`, and all-zero rows, which are padding in stored activations."""
    # Written so that NaN passes, and is reported instead of dropped.
    norms = jnp.linalg.norm(x, axis=-1)
    return is_usable & ~((norms > max_norm) | (norms == 0))


def compute_joint_mask(
    activations: Sequence[Float[Array, "*tokens width"]],
    is_usable: Bool[Array, "*tokens"],
    max_norms: Sequence[Float[Array, ""] | float],
) -> Bool[Array, "*tokens"]:
    """Return the tokens that pass the token mask at every site of a dictionary."""
    for x, max_norm in zip(activations, max_norms, strict=True):
        is_usable = compute_token_mask(x, is_usable, max_norm)
    return is_usable


def measure_max_norm(activations: Float[np.ndarray, "tokens width"]) -> float:
    """Return OUTLIER_FACTOR times the median norm, ignoring all-zero padding rows."""
    norms = np.linalg.norm(activations.astype(np.float64), axis=-1)
    return float(OUTLIER_FACTOR * np.median(norms[norms != 0])) if norms.any() else 0.0
