"""Matches control features to the tested features on their covariates."""

import math

import numpy as np
import scipy.optimize
import scipy.sparse
import scipy.spatial
from jaxtyping import Float, Int

from sae_jax.errors import UserError

MIN_CONTROL_COUNT = 39


def count_controls(feature_count: int) -> int:
    """Return the number of controls per feature: at least 4, and at least 39 in total, for p = 0.025."""
    return max(4, math.ceil(MIN_CONTROL_COUNT / feature_count))


def match_controls(
    covariates: Float[np.ndarray, "latents covariates"],
    tested: list[int],
    pool: list[int],
    controls_per_feature: int | None = None,
) -> tuple[Int[np.ndarray, "features controls"], Float[np.ndarray, "features covariates"]]:
    """Assign distinct controls from `pool` to each feature, minimising the total squared distance.

    Return the controls and each feature's standardised differences from their mean.
    """
    controls_per_feature = controls_per_feature or count_controls(len(tested))
    if len(pool) < controls_per_feature * len(tested):
        raise UserError(
            f"{len(tested)} feature(s) need {controls_per_feature * len(tested)} controls, and only "
            f"{len(pool)} others fire often enough: give more prompts, or lower test.fires_on"
        )
    standardised = covariates / np.maximum(covariates[tested + pool].std(0), 1e-9)
    distances = scipy.spatial.distance.cdist(
        standardised[np.repeat(tested, controls_per_feature)], standardised[pool], "sqeuclidean"
    )
    controls = np.asarray(pool)[scipy.optimize.linear_sum_assignment(distances)[1]].reshape(
        len(tested), controls_per_feature
    )
    return controls, standardised[tested] - standardised[controls].mean(1)


def compute_correlations(
    codes: scipy.sparse.csc_array, activations: Float[np.ndarray, " tokens"]
) -> Float[np.ndarray, " latents"]:
    """Return the Pearson correlation over tokens of `activations` with every feature."""
    centred = activations.astype(np.float64) - activations.mean(dtype=np.float64)
    sums_of_squares = (codes * codes).sum(0) - codes.sum(0) ** 2 / len(centred)
    return (codes.T @ centred) / np.sqrt(np.maximum(sums_of_squares * (centred @ centred), 1e-12))
