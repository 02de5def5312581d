"""k-sparse probing as SAEBench defines it (Karvonen et al. 2025): binary classification from k latents."""

from typing import Any

import numpy as np
import scipy.sparse
import scipy.stats
from jaxtyping import Bool

from sae_jax.data.prompts import LabelledTable
from sae_jax.features.labelled_split import split_by_label
from sae_jax.probing.lens import Lens

PROBE_SIZES = (1, 2, 5)


def fit_sparse_probes(
    lens: Lens, table: LabelledTable, seed: int, drop_near_copies: bool = True
) -> list[list[dict[str, Any]]]:
    """Return, per SAE and k, the held-out accuracy of k latents and of k activation coordinates."""
    positive, random = np.asarray(table.labels), np.random.default_rng(seed)
    count_per_label = min(positive.sum(), (~positive).sum())
    rows = np.sort(
        np.concatenate(
            [random.permutation(np.flatnonzero(side))[:count_per_label] for side in (positive, ~positive)]
        )
    )
    table, positive, site_indices = table.select_rows(rows.tolist()), positive[rows], range(len(lens.saes))
    held_out = split_by_label(table, seed, drop_near_copies)
    batches = [
        [
            (
                batch.pool_codes(site_index, "mean"),
                scipy.sparse.csr_array(batch.compute_mean_activations(site_index)),
            )
            for site_index in site_indices
        ]
        for batch in lens.stream(table.texts)
    ]

    def evaluate_probes(site_index: int, size: int) -> dict[str, Any]:
        latent_probe, coordinate_probe = (
            fit_probe(
                scipy.sparse.vstack([batch[site_index][side] for batch in batches], format="csr"),
                positive,
                held_out,
                size,
            )
            for side in (0, 1)
        )
        return {"k": size, **latent_probe, "model_accuracy": coordinate_probe["accuracy"]}

    return [[evaluate_probes(site_index, size) for size in PROBE_SIZES] for site_index in site_indices]


def fit_probe(
    pooled: scipy.sparse.csr_array,
    positive: Bool[np.ndarray, " texts"],
    held_out: Bool[np.ndarray, " texts"],
    size: int,
) -> dict[str, Any]:
    """Fit an L2-penalised logistic regression on the `size` columns whose label means differ most."""
    # Imported lazily: it takes 0.2 s, and most evaluations fit no probe.
    from sklearn.linear_model import LogisticRegression

    difference = pooled[~held_out & positive].mean(0) - pooled[~held_out & ~positive].mean(0)
    feature_indices = np.argsort(-np.abs(difference), kind="stable")[:size]
    x = pooled[:, feature_indices].toarray().astype(np.float64)
    # Newton's method converges in a few steps, whatever the scale of the activations.
    probe = LogisticRegression(solver="newton-cholesky").fit(x[~held_out], positive[~held_out])
    is_correct = probe.predict(x[held_out]) == positive[held_out]
    bounds = scipy.stats.binomtest(int(is_correct.sum()), len(is_correct)).proportion_ci(method="wilson")
    return {
        "features": feature_indices.tolist(),
        "accuracy": float(is_correct.mean()),
        "interval": [float(bound) for bound in bounds],
    }
