"""The six axes of control (Zhang 2026). Each metric has a bootstrap interval over pairs or prompts."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import scipy.stats
from jaxtyping import Float

from sae_jax.config.control import AxesConfig
from sae_jax.control.sparse.trial import Readouts
from sae_jax.stats import estimate_mean

EPSILON = 1e-6
TARGET_FRACTIONS, TOLERANCE_FRACTION = (0.25, 0.5, 0.75, 1.0, 1.25), 0.05
"""Default feedback targets and tolerance, as fractions of the source-to-target gap."""

type Weights = Float[np.ndarray, "samples pairs"]
type Estimate = dict[str, Any]


def measure_reachability(gap: Readouts, readout_change: Readouts) -> Estimate:
    return estimate_mean(
        lambda weights: (
            _compute_weighted_norm(weights, gap - readout_change)
            / (_compute_weighted_norm(weights, gap) + EPSILON)
        ),
        len(gap),
    )


def measure_reversal(source: Readouts, target: Readouts, reversed_target: Readouts) -> Estimate:
    return estimate_mean(
        lambda weights: (
            _compute_weighted_norm(weights, reversed_target - target)
            / _compute_weighted_norm(weights, reversed_target - source)
        ),
        len(source),
    )


def measure_recovery(gap: Readouts, readout_change: Readouts) -> Estimate:
    """Return the fraction of the mean gap that is closed. Multiple readouts are projected onto it."""
    return estimate_mean(
        lambda weights: (
            ((weights @ readout_change) * (weights @ gap)).sum(1) / np.square(weights @ gap).sum(1)
        ),
        len(gap),
    )


def measure_dose_response(
    gap: Readouts, readout_changes: Readouts, doses: Sequence[float]
) -> tuple[list[Estimate], Estimate]:
    """Return the progress at each dose, and its Spearman correlation with the dose."""

    def compute_progress(weights: Weights) -> Float[np.ndarray, "samples doses"]:
        return (
            len(gap)
            * weights
            @ (gap * readout_changes).sum(-1).T
            / (_compute_weighted_norm(weights, gap) ** 2 + EPSILON)[:, None]
        )

    def compute_spearman(weights: Weights) -> Float[np.ndarray, " samples"]:
        ranks = scipy.stats.rankdata(compute_progress(weights), axis=1)
        with warnings.catch_warnings(action="ignore", category=scipy.stats.ConstantInputWarning):
            return scipy.stats.pearsonr(ranks, scipy.stats.rankdata(doses)[None], axis=1).statistic

    def estimate_progress(dose_index: int) -> Estimate:
        return estimate_mean(lambda weights: compute_progress(weights)[:, dose_index], len(gap))

    curve = [estimate_progress(dose_index) for dose_index in range(len(doses))]
    return curve, estimate_mean(compute_spearman, len(gap))


def get_feedback_settings(
    config: AxesConfig, source: Readouts, gap: Readouts, readout_change: Readouts
) -> dict[str, Any]:
    """Return the gain, tolerance and targets. Unset values are derived from the fitting pairs.

    The default gain, 1 / slope, is half the stability limit.
    """
    mean_gap, slope = float(gap.mean()), float(readout_change.mean())
    return {
        "gain": config.gain if config.gain is not None else 1 / slope if slope else 0.0,
        "tolerance": config.tolerance or TOLERANCE_FRACTION * abs(mean_gap),
        "targets": list(
            config.targets or (float(source.mean()) + fraction * mean_gap for fraction in TARGET_FRACTIONS)
        ),
    }


def measure_feedback(
    compute_readouts: Callable[[Sequence[float]], Readouts],
    gain: float,
    tolerance: float,
    targets: list[float],
    max_updates: int,
) -> list[dict[str, Any]]:
    """Run one loop per target: dose ← dose + gain · (target - mean readout), until within `tolerance`."""
    traces: list[list[dict[str, float]]] = [[] for _ in targets]
    doses, last_readouts = dict.fromkeys(range(len(targets)), 0.0), {}
    while doses:
        for (loop_index, dose), readout in zip(
            list(doses.items()), compute_readouts(list(doses.values())), strict=True
        ):
            last_readouts[loop_index], error = readout[:, 0], targets[loop_index] - float(readout.mean())
            traces[loop_index].append({"dose": dose, "readout": float(readout.mean())})
            doses[loop_index] += gain * error
            if not abs(error) > tolerance or len(traces[loop_index]) > max_updates:
                del doses[loop_index]

    def summarise_loop(loop_index: int, target: float) -> dict[str, Any]:
        error = estimate_mean(
            lambda weights: np.abs(target - weights @ last_readouts[loop_index]),
            len(last_readouts[loop_index]),
        )
        hit, trace = error["value"] <= tolerance, traces[loop_index]
        summary = {
            "target": target,
            "dose": trace[-1]["dose"],
            "error": error["value"],
            "interval": error["interval"],
        }
        return {**summary, "hit": hit, "hit_at_dose_0": hit and len(trace) == 1, "trace": trace}

    return [summarise_loop(loop_index, target) for loop_index, target in enumerate(targets)]


def compute_mean(values: Float[np.ndarray, " rows"]) -> Estimate:
    return estimate_mean(lambda weights: weights @ values, len(values))


def _compute_weighted_norm(weights: Weights, values: Readouts) -> Float[np.ndarray, " samples"]:
    return np.sqrt(len(values) * weights @ np.square(values).sum(1))
