"""The rows that sparsify trains on, in the order in which it caches their activations."""

from pathlib import Path

import numpy as np


def load_shuffled_rows(path: str | Path, context: int) -> np.ndarray:
    """Return the complete rows of a token file, shaped [rows, context], in a fixed random order."""
    tokens = np.fromfile(path, "<i4")
    return np.random.default_rng(0).permutation(
        tokens[: len(tokens) // context * context].reshape(-1, context)
    )
