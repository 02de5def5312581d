"""Normalisation and nearest neighbours of decoder rows."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float


def normalise_rows(vectors: Float[np.ndarray, "... width"]) -> Float[np.ndarray, "... width"]:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-30)


def find_nearest_features(
    decoder: Float[np.ndarray, "latents width"], features: Sequence[int], count: int = 6
) -> list[list[tuple[int, float]]]:
    """Return each feature's `count` nearest other features by decoder cosine, with the cosines."""
    rows, neighbours = normalise_rows(decoder), []
    for feature, cosines in zip(features, rows[list(features)] @ rows.T, strict=True):
        nearest_indices = [other for other in np.argsort(-cosines)[: count + 1].tolist() if other != feature]
        neighbours.append([(other, round(float(cosines[other]), 2)) for other in nearest_indices[:count]])
    return neighbours
