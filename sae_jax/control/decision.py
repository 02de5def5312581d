"""The rule that gives a test its verdict, shared by `causal_test` and `layer_scan`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool

from sae_jax.control.judges.calibration import MAX_TOLERATED_MISSING_FRACTION
from sae_jax.control.judges.verdicts import MAX_SCORE, MIN_SCORE

SMALLEST_EFFECT_NATS, SMALLEST_EFFECT_POINTS = 0.1, 0.5
"""Defaults of `smallest_effect`, for a log-probability and for a judge's score."""
MIN_NULL_PROMPT_COUNT = 10
"""A bootstrap interval over fewer prompts is too narrow to rule out an effect."""
MAX_MISSING_FRACTION = 0.5
"""The fraction of missing judge scores above which a test is invalid."""
FAILED_CALIBRATION = "the judge failed its calibration: use another judge or judge.rubric"


def decide_verdict(
    p: float,
    opposite_p: float,
    effect: float,
    interval: Sequence[float],
    *,
    alpha: float,
    smallest_effect: float,
    invalid_reason: str | None = None,
    no_null_reason: str | None = None,
    undecided_reason: str | None = None,
) -> dict[str, Any]:
    """Return `verdict`, its `reason` or None, `opposite_p` and `smallest_effect`.

    Both p-values are corrected. `invalid_reason` forces `inconclusive`; `no_null_reason` excludes `null`.
    `undecided_reason` replaces the generic reason of any other `inconclusive`.
    """
    low, high = interval
    if invalid_reason:
        verdict, reason = "inconclusive", invalid_reason
    elif p <= alpha:
        is_small = abs(effect) < smallest_effect
        verdict, reason = "beyond_controls", f"the effect is small, under {smallest_effect:g}" * is_small
    elif opposite_p <= alpha:
        verdict = "opposite_sign"
        reason = (
            "the test passes against the planned sign, which is no finding: plan that sign on new prompts"
        )
    elif no_null_reason:
        verdict, reason = "inconclusive", no_null_reason
    elif -smallest_effect < low and high < smallest_effect:
        verdict, reason = "null", ""
    else:
        is_large = low >= smallest_effect or high <= -smallest_effect
        verdict = "inconclusive"
        reason = undecided_reason or (
            f"the effect exceeds {smallest_effect:g}, but its rank among the controls does not pass: "
            "plan fewer tests or other features"
            if is_large
            else f"the interval allows an effect of {smallest_effect:g}: give more prompts"
        )
    return {
        "verdict": verdict,
        "reason": reason or None,
        "opposite_p": opposite_p,
        "smallest_effect": smallest_effect,
    }


def check_prompt_count(prompt_count: int, config_key: str) -> str | None:
    """Return why `prompt_count` prompts cannot support `null`, or None."""
    if prompt_count >= MIN_NULL_PROMPT_COUNT:
        return None
    return (
        f"an effect was measured on {prompt_count} prompts, and a null needs {MIN_NULL_PROMPT_COUNT}: "
        f"give more prompts, or raise {config_key}"
    )


def check_missing_scores(
    is_missing: Bool[np.ndarray, "*tested members prompts"],
) -> tuple[str | None, str | None]:
    """Return `invalid_reason` and `no_null_reason`. Member 0 is tested, and the others are its controls."""
    tested_fraction, control_fraction = is_missing[..., 0, :].mean(), is_missing[..., 1:, :].mean()
    reason = (
        f"the judge gave no score for {is_missing.sum():,} of {np.ma.count(is_missing):,} responses: "
        "use a judge that scores them"
    )
    # The responses that an edit changes most are the likeliest to be refused, so a null allows none.
    return (
        reason if max(tested_fraction, control_fraction) > MAX_MISSING_FRACTION else None,
        reason if tested_fraction > 0 or control_fraction > MAX_TOLERATED_MISSING_FRACTION else None,
    )


def check_scale_range(control_score: float, planned_effect: float) -> str | None:
    """Return why the judge's scale cannot show the signed `planned_effect`, or None."""
    if MIN_SCORE <= control_score + planned_effect <= MAX_SCORE:
        return None
    return (
        f"the controls score {control_score:.2f}, so an effect of {planned_effect:+g} is outside the scale "
        f"of {MIN_SCORE} to {MAX_SCORE}: use other prompts"
    )
