"""Statistical tests and confidence intervals, independent of models and SAEs."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import scipy.optimize
import scipy.sparse
import scipy.stats
from jaxtyping import Bool, Float, Int

BOOTSTRAP_COUNT = 1000
POOLED_VARIANCE_WEIGHT = 0.25
"""The weight with which the mean variance over all cells is added to each cell's variance."""


def compute_auc(
    scores: scipy.sparse.sparray, positive: Bool[np.ndarray, " rows"]
) -> Float[np.ndarray, " columns"]:
    """Return the AUC of each column of non-negative `scores`, ties counting half. Sorts only nonzeros."""
    entries = scipy.sparse.coo_array(scores)
    row_count, column_count = entries.shape
    # Ranked over all columns at once, in the order of column and then value.
    ranks = scipy.stats.rankdata(
        entries.col.astype(np.int64) * (entries.nnz + 1) + scipy.stats.rankdata(entries.data, "dense")
    )
    nonzero_counts = np.bincount(entries.col, minlength=column_count)
    zero_counts = row_count - nonzero_counts
    ranks += (zero_counts - (np.cumsum(nonzero_counts) - nonzero_counts))[entries.col]
    is_positive, positive_count = positive[entries.row], int(positive.sum())
    rank_sums = np.bincount(entries.col[is_positive], ranks[is_positive], column_count)
    rank_sums = (
        rank_sums
        + (positive_count - np.bincount(entries.col[is_positive], minlength=column_count))
        * (zero_counts + 1)
        / 2
    )
    return (rank_sums - positive_count * (positive_count + 1) / 2) / (
        positive_count * (row_count - positive_count)
    )


def compute_auc_with_interval(
    scores: Float[np.ndarray, " rows"],
    positive: Bool[np.ndarray, " rows"],
    clusters: Int[np.ndarray, " rows"] | None = None,
) -> tuple[float, list[float]]:
    """Return the AUC and a 95% interval: the union of DeLong et al.'s (1988) and a score interval.

    DeLong's uses the empirical variance, but has zero width when the labels separate or all scores tie.
    Within a label, rows with equal `clusters` are one observation.
    """
    ranks, sides = scipy.stats.rankdata(scores), (positive, ~positive)
    clusters = np.arange(len(scores)) if clusters is None else clusters
    placements = [(ranks[side] - scipy.stats.rankdata(scores[side])) / (~side).sum() for side in sides]
    deviations = [
        np.bincount(
            np.unique(clusters[side], return_inverse=True)[1], side_placements - side_placements.mean()
        )
        / len(side_placements)
        for side, side_placements in zip(sides, placements, strict=True)
    ]
    value = placements[0].mean()
    error = np.sqrt(sum(len(sums) * sums.var(ddof=1) for sums in deviations))
    low, high = compute_auc_score_interval(float(value), *map(len, deviations))
    bounds = [min(low, value - 1.96 * error), max(high, value + 1.96 * error)]
    return float(value), np.clip(bounds, 0, 1).tolist()


def compute_auc_score_interval(value: float, positive_count: int, negative_count: int) -> tuple[float, float]:
    """Return the true AUCs within 1.96 of their standard errors of `value`, as in Wilson's interval.

    The variance is Hanley and McNeil's, with the mean of the two counts in its numerator.
    """
    mean_count = (positive_count + negative_count) / 2

    def compute_excess(true_auc: float) -> float:
        factor = 1 + (mean_count - 1) * ((1 - true_auc) / (2 - true_auc) + true_auc / (1 + true_auc))
        variance = true_auc * (1 - true_auc) * factor / (positive_count * negative_count)
        return (true_auc - value) ** 2 - 1.96**2 * variance

    # At a value of 0 or 1 the variance vanishes, so the search starts just inside.
    start = min(max(value, 1e-9), 1 - 1e-9)
    low = scipy.optimize.brentq(compute_excess, 0, start) if value > 0 else 0.0
    high = scipy.optimize.brentq(compute_excess, start, 1) if value < 1 else 1.0
    return low, high


def estimate_mean(
    statistic: Callable[[Float[np.ndarray, "samples rows"]], Float[np.ndarray, " samples"]], row_count: int
) -> dict[str, Any]:
    """Return `statistic` at uniform row weights, which sum to 1, and its 95% bootstrap interval.

    The value and the bounds can be NaN or infinite.
    """
    draws = np.random.default_rng(0).multinomial(
        row_count, np.full(row_count, 1 / row_count), BOOTSTRAP_COUNT
    )
    with np.errstate(all="ignore"):
        value, *resampled = statistic(np.vstack([np.ones(row_count), draws]) / row_count)
    defined = [sample for sample in resampled if not np.isnan(sample)] or [np.nan]
    return {
        "value": float(value),
        "interval": np.quantile(defined, [0.025, 0.975], method="nearest").tolist(),
    }


def count_controls_beaten(
    tested: Float[np.ndarray, " features"], controls: Float[np.ndarray, "features controls"], sign: int
) -> Int[np.ndarray, " features"]:
    """Count the controls that `tested` strictly exceeds in the direction of `sign`."""
    return (sign * tested[:, None] > sign * controls).sum(1)


def compute_rank_p(effects: Float[np.ndarray, "features members"]) -> float:
    """Return the exact one-sided p of member 0's summed ranks, under exchangeable members.

    Tied members share their mean rank, so a feature that ties with all its controls is evidence for no sign.
    """
    # Mean ranks are multiples of 0.5.
    doubled_ranks = np.rint(2 * scipy.stats.rankdata(effects, axis=1)).astype(int)
    distributions = [np.bincount(ranks) / len(ranks) for ranks in doubled_ranks]
    return min(float(functools.reduce(np.convolve, distributions)[doubled_ranks[:, 0].sum() :].sum()), 1.0)


def compute_diagonal_p(matrix: Float[np.ndarray, "features features"], random: np.random.Generator) -> float:
    """Return the one-sided p of the mean diagonal, under permutations of the columns."""
    rows = np.arange(len(matrix))

    def compute_diagonal_mean(
        columns: Int[np.ndarray, "... features"], axis: int
    ) -> Float[np.ndarray, "..."]:
        return matrix[rows, columns.astype(int)].mean(axis)

    test = scipy.stats.permutation_test(
        (rows,), compute_diagonal_mean, permutation_type="pairings", alternative="greater", rng=random
    )
    return float(test.pvalue)


def add_pooled_variance(variances: Float[np.ndarray, "*scans cells"]) -> Float[np.ndarray, "*scans cells"]:
    return variances + POOLED_VARIANCE_WEIGHT * variances.mean(-1, keepdims=True)


def standardise_effects(
    effects: Float[np.ndarray, "*scans cells members"],
) -> Float[np.ndarray, "*scans cells members"]:
    """Standardise each cell over its group and controls together, which keeps them exchangeable.

    Without the pooled variance, one outlier among tied members gets the largest possible z at any size.
    """
    deviations = np.sqrt(add_pooled_variance(effects.var(-1, ddof=1)))[..., None]
    return (effects - effects.mean(-1, keepdims=True)) / np.where(deviations > 1e-9, deviations, np.inf)


def compute_maximum_p(scores: Float[np.ndarray, "*scans cells members"]) -> Float[np.ndarray, "*scans cells"]:
    """Return member 0's p per cell, against each control's maximum over cells (Westfall and Young 1993)."""
    maxima = scores[..., 1:].max(-2, keepdims=True)
    return (1 + (maxima >= scores[..., :1] - 1e-9).sum(-1)) / scores.shape[-1]


def simulate_detectable_effect(
    cell_count: int, control_count: int, alpha: float, power: float = 0.8
) -> float:
    """Return the one-cell effect, in control deviations, detected with `power` under t₃ noise."""
    effects = np.random.default_rng(0).standard_t(3, (400, cell_count, control_count + 1)) / np.sqrt(3)
    is_planted = np.zeros(effects.shape[1:])
    is_planted[0, 0] = 1

    def compute_power_deficit(size: float) -> float:
        scores = standardise_effects(effects + size * is_planted)
        return power - 1e-9 - np.mean(compute_maximum_p(scores)[:, 0] <= alpha)

    return round(
        scipy.optimize.bisect(compute_power_deficit, 0, 1000, xtol=0.05)
        if compute_power_deficit(0) > 0
        else 0,
        1,
    )


def apply_holm_correction(p_values: Sequence[float]) -> list[float]:
    """Return Holm's step-down adjusted p-values, in the order of `p_values`."""
    # Neither SciPy nor scikit-learn has it. statsmodels 0.15 takes 0.4 s per call, in `gc.collect()`.
    order = np.argsort(p_values)
    adjusted = np.maximum.accumulate(np.asarray(p_values)[order] * np.arange(len(order), 0, -1))
    return np.minimum(adjusted, 1)[np.argsort(order)].tolist()


def compute_difference_interval(
    sums: Float[np.ndarray, "features members prompts"],
    counts: Float[np.ndarray, "features members prompts"],
    random: np.random.Generator,
) -> list[float]:
    """Bootstrap a 95% interval of first member minus mean of the others, over features and prompts."""
    feature_count, _, prompt_count = sums.shape
    weights = random.multinomial(prompt_count, np.full(prompt_count, 1 / prompt_count), BOOTSTRAP_COUNT).T
    with np.errstate(invalid="ignore"):
        means = np.ma.masked_invalid((sums @ weights) / (counts @ weights))
    differences = means[:, 0] - means[:, 1:].mean(1)
    resampled = differences[
        random.integers(feature_count, size=(feature_count, BOOTSTRAP_COUNT)), np.arange(BOOTSTRAP_COUNT)
    ]
    return np.quantile(resampled.mean(0).compressed(), [0.025, 0.975]).tolist()
