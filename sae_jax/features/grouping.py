"""Three ways to group the features that fire on a concept's aligned tokens."""

import numpy as np
import scipy.sparse
import scipy.spatial.distance
from jaxtyping import Float, Int
from scipy.cluster import hierarchy

from sae_jax.config.scan import GroupsConfig
from sae_jax.probing.encoded import EncodedBatch


def find_feature_groups(
    encoded: EncodedBatch,
    aligned: Int[np.ndarray, " aligned"],
    decoder: Float[np.ndarray, "latents width"],
    config: GroupsConfig,
) -> dict[str, list[int]]:
    """Return each grouping's features by descending score: the excess firing rate on `aligned` tokens."""
    codes, background_mask = encoded.codes[0], encoded.mask[0].copy()
    background_mask[aligned] = False
    is_active = (codes > 0).astype(np.float64)
    scores = is_active[aligned].mean(0) - is_active[background_mask].sum(0) / max(background_mask.sum(), 1)
    candidates = np.argsort(-scores, kind="stable")[: min(config.candidates, np.count_nonzero(scores > 0))]
    top_token_codes = codes[aligned[:1]].toarray().ravel()
    single_token = np.argsort(-top_token_codes, kind="stable")[
        : min(config.size, np.count_nonzero(top_token_codes))
    ].tolist()
    if len(candidates) < 2:
        return {"cluster": candidates.tolist(), "linkage": candidates.tolist(), "single_token": single_token}

    if config.similarity == "cosine":
        distances = scipy.spatial.distance.pdist(decoder[candidates], "cosine")
    else:
        distances = scipy.spatial.distance.squareform(
            1 - _compute_correlations(codes[encoded.mask[0]][:, candidates]), checks=False
        )
    distances = np.maximum(distances, 0)
    # Ward's method needs Euclidean distances, which for unit vectors are proportional to sqrt(distances).
    clusters = hierarchy.fcluster(
        hierarchy.ward(np.sqrt(distances)), -(-len(candidates) // config.size), "maxclust"
    )
    return {
        "cluster": candidates[clusters == clusters[0]].tolist(),
        "linkage": candidates[_find_largest_subtree(hierarchy.average(distances), config.size)].tolist(),
        "single_token": single_token,
    }


def _compute_correlations(codes: scipy.sparse.csr_array) -> Float[np.ndarray, "features features"]:
    codes = codes.astype(np.float64)
    covariations = (codes.T @ codes).toarray() - np.outer(codes.sum(0), codes.mean(0))
    deviations = np.sqrt(np.maximum(covariations.diagonal(), 1e-12))
    return covariations / np.outer(deviations, deviations)


def _find_largest_subtree(tree: Float[np.ndarray, "merges 4"], max_size: int) -> list[int]:
    """Return the leaves of the largest subtree that contains leaf 0 and at most `max_size` leaves."""
    nodes = hierarchy.to_tree(tree, rd=True)[1]
    subtrees = (leaves for node in nodes if node.count <= max_size and 0 in (leaves := node.pre_order()))
    return sorted(max(subtrees, key=len))
