"""Selects the tokens of a concept's texts that are most aligned with its subspace."""

import numpy as np
from jaxtyping import Bool, Float, Int

from sae_jax.errors import UserError
from sae_jax.probing.encoded import EncodedBatch

type Subspace = Float[np.ndarray, "rank width"]


def compute_concept_subspace(
    encoded: EncodedBatch, positive: Bool[np.ndarray, " texts"], rank: int = 1
) -> Subspace:
    """Return `rank` orthonormal rows: the labels' mean difference, then the principal directions."""
    means = encoded.compute_mean_activations(0).astype(np.float64)
    (mean_direction,) = orthonormalise_rows((means[positive].mean(0) - means[~positive].mean(0))[None])
    if rank == 1:
        return mean_direction[None]
    centred_means = means[positive] - means[positive].mean(0)
    principal_directions = np.linalg.svd(
        centred_means - np.outer(centred_means @ mean_direction, mean_direction), full_matrices=False
    ).Vh
    return orthonormalise_rows(np.vstack([mean_direction, principal_directions[: rank - 1]]))


def orthonormalise_rows(vectors: Subspace) -> Subspace:
    """Return an orthonormal basis of the rows' span that preserves the first row's direction."""
    if not np.isfinite(vectors).all() or np.linalg.matrix_rank(vectors) < len(vectors):
        raise UserError("the concept's directions are zero, not finite, or linearly dependent")
    basis, upper_triangular = np.linalg.qr(vectors.T)
    return (basis * np.sign(upper_triangular.diagonal())).T


def select_aligned_tokens(
    encoded: EncodedBatch, positive: Bool[np.ndarray, " texts"], subspace: Subspace, count_per_text: int = 3
) -> Int[np.ndarray, " aligned"]:
    """Return the `count_per_text` most aligned tokens of each positive text, in descending order of score."""
    tokens = np.flatnonzero(encoded.mask[0] & positive[encoded.text_indices])
    x = encoded.activations[0][tokens]
    projections = x @ subspace.T.astype(x.dtype)
    scores = (
        projections[:, 0] if len(subspace) == 1 else np.linalg.norm(projections, axis=1)
    ) / np.linalg.norm(x, axis=1)
    order = np.lexsort((-scores, text_indices := encoded.text_indices[tokens]))
    selected = order[
        np.arange(len(order)) - np.searchsorted(text_indices[order], text_indices[order]) < count_per_text
    ]
    return tokens[selected[np.argsort(-scores[selected], kind="stable")]]
