"""Computes a scan's verdicts from judged responses, with a max-statistic correction over cells."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from sae_jax import stats
from sae_jax.config.scan import ScanConfig
from sae_jax.control import decision
from sae_jax.control.scan.layer import DIFFERENCE_OF_MEANS, format_sae_key, select_sae_keys

type Record = dict[str, Any]
MIN_NULL_FLUENT_FRACTION = 0.5
DISFLUENT_REASON = "most responses are disfluent: lower scan.doses"
type Changes = Float[np.ndarray, "*cells members prompts"]


def compute_effects(changes: Changes) -> Float[np.ndarray, "*cells members"]:
    """Return the mean of `changes` over the prompts that have a score."""
    return np.nansum(changes, -1) / np.maximum((~np.isnan(changes)).sum(-1), 1)


def compare_with_controls(changes: Changes) -> Record:
    """Compare a group's effect with its controls' effects. Intervals are bootstrapped over prompts."""
    has_score, filled_changes, effects = ~np.isnan(changes), np.nan_to_num(changes), compute_effects(changes)

    def compute_weighted_means(
        weights: Float[np.ndarray, "samples prompts"],
    ) -> Float[np.ndarray, "samples members"]:
        return weights @ filled_changes.T / np.maximum(weights @ has_score.T, 1e-12)

    group_change = stats.estimate_mean(
        lambda weights: compute_weighted_means(weights)[:, 0], changes.shape[1]
    )
    result = {
        "change": group_change["value"],
        "change_interval": group_change["interval"],
        "missing": int((~has_score[0]).sum()),
    }
    if len(changes) == 1:
        return result
    difference = stats.estimate_mean(
        lambda weights: (means := compute_weighted_means(weights))[:, 0] - means[:, 1:].mean(1),
        changes.shape[1],
    )
    band = np.quantile(effects[1:], [0.025, 0.975]).tolist()
    controls = {
        "controls_mean": float(effects[1:].mean()),
        "controls_band": band,
        "controls_missing": float((~has_score[1:]).mean()),
    }
    return {**result, "effect": difference["value"], "interval": difference["interval"], **controls}


def summarise_scan(
    layers: Sequence[Record],
    settings: ScanConfig,
    first_late_layer: int,
    is_calibrated: bool,
    detectable_effect: float,
    unsteered_score: float,
) -> Record:
    """Return the tests, the baselines, the late-layer contrast and the agreement between groupings.

    `detectable_effect` is in control deviations. Unless `is_calibrated`, every verdict is inconclusive.
    """
    all_cells = [cell for layer in layers for cell in layer["cells"]]
    cells = [cell for cell in all_cells if cell["grouping"] != DIFFERENCE_OF_MEANS]
    changes = np.array([cell["changes"] for cell in cells], np.float64)
    # A result must also hold when missing scores and disfluent responses count as no change.
    strict_changes = np.nan_to_num(changes) * np.array([cell["fluent"] for cell in cells])
    judged_z, strict_z = (
        stats.standardise_effects(settings.sign * compute_effects(cell_changes))
        for cell_changes in (changes, strict_changes)
    )
    judged_p, (p_values, opposite_p_values) = (
        stats.compute_maximum_p(judged_z),
        _compute_p_values([judged_z, strict_z]),
    )
    # Scaled so that cells of equal variance keep their own deviation, the unit of `detectable_effect`.
    deviations = np.sqrt(
        stats.add_pooled_variance(compute_effects(changes)[:, 1:].var(1, ddof=1))
        / (1 + stats.POOLED_VARIANCE_WEIGHT)
    )
    smallest_effect = settings.smallest_effect or decision.SMALLEST_EFFECT_POINTS
    decide_verdict = functools.partial(
        decision.decide_verdict, alpha=settings.alpha, smallest_effect=smallest_effect
    )

    tests, invalid_reasons, no_null_reasons = [], [], []
    for index, cell in enumerate(cells):
        comparison, p = compare_with_controls(changes[index]), float(p_values[index])
        mostly_missing_reason, missing_reason = decision.check_missing_scores(np.isnan(changes[index]))
        invalid_reasons.append(mostly_missing_reason if is_calibrated else decision.FAILED_CALIBRATION)
        no_null_reasons.append(
            missing_reason
            or (DISFLUENT_REASON if np.mean(cell["fluent"][0]) < MIN_NULL_FLUENT_FRACTION else None)
            or decision.check_scale_range(
                unsteered_score + comparison["controls_mean"], settings.sign * smallest_effect
            )
            or decision.check_prompt_count(changes.shape[-1], "scan.prompts")
        )
        name = f"layer_{format_sae_key(cell)}_{cell['grouping']}" + f"_dose_{cell['dose']:g}" * (
            len(settings.doses) > 1
        )
        tests.append(
            {
                "name": name,
                **_describe_cell(cell),
                "features": cell["members"][0],
                # Layer records of earlier releases have no tokens.
                "feature_tokens": cell.get("feature_tokens"),
                "group": cell["group"],
                **decide_verdict(
                    p,
                    float(opposite_p_values[index]),
                    comparison["effect"],
                    comparison["interval"],
                    invalid_reason=invalid_reasons[-1],
                    no_null_reason=no_null_reasons[-1],
                ),
                "p": p,
                "p_as_judged": float(judged_p[index]),
                "z": float(judged_z[index, 0]),
                "strict_z": float(strict_z[index, 0]),
                "detectable_effect": float(detectable_effect * deviations[index]),
                "controls_fluent": float(np.mean(cell["fluent"][1:])),
                **comparison,
            }
        )
    baselines = [
        {
            **_describe_cell(baseline_cell),
            **compare_with_controls(np.array(baseline_cell["changes"], np.float64)),
        }
        for baseline_cell in all_cells
        if baseline_cell["grouping"] == DIFFERENCE_OF_MEANS
    ]
    is_late = np.array([cell["layer"] >= first_late_layer for cell in cells])
    contrast = None
    if 0 < is_late.sum() < len(is_late):
        contrast = _compute_late_contrast([judged_z, strict_z], changes, is_late)
        contrast |= decide_verdict(
            *(contrast[key] for key in ("p", "opposite_p", "effect", "interval")),
            # A cell that was not measured is one term of the contrast, which the other cells still test.
            invalid_reason=invalid_reasons[0] if all(invalid_reasons) else None,
            no_null_reason=next(filter(None, no_null_reasons), None),
        )
    return {
        "tests": tests,
        "baselines": baselines,
        "late_layers": contrast and {"from": first_late_layer, **contrast},
        "agreement": _compute_agreement(tests),
    }


def select_best_test(tests: Sequence[Record]) -> Record:
    """Return the test with the smallest corrected p, and among ties the largest z."""
    return min(tests, key=lambda test: (test["p"], -min(test["z"], test["strict_z"])))


def _describe_cell(cell: Record) -> Record:
    cell_keys = {**select_sae_keys(cell), "grouping": cell["grouping"], "dose": cell["dose"]}
    return {**cell_keys, "fluent": float(np.mean(cell["fluent"][0])), "surprise": cell["surprise"][0]}


def _compute_p_values(z_scores: list[Float[np.ndarray, "cells members"]]) -> Float[np.ndarray, "2 cells"]:
    """Return the largest corrected p over `z_scores`, for the planned sign and for the opposite one."""
    return np.array([stats.compute_maximum_p(sign * np.array(z_scores)).max(0) for sign in (1, -1)])


def _compute_late_contrast(
    z_scores: list[Float[np.ndarray, "cells members"]], changes: Changes, is_late: Bool[np.ndarray, " cells"]
) -> Record:
    """Rank the group's late-minus-early mean z among those of its controls.

    `effect` and `interval` are that difference in judge score points, with missing scores as no change.
    """
    z_differences = [z[is_late].mean(0) - z[~is_late].mean(0) for z in z_scores]
    p, opposite_p = _compute_p_values([z_difference[None] for z_difference in z_differences])[:, 0].tolist()
    filled_changes = np.nan_to_num(changes)
    difference = compare_with_controls(filled_changes[is_late].mean(0) - filled_changes[~is_late].mean(0))
    return {
        "lead": float(z_differences[0][0]),
        "controls_band": np.quantile(z_differences[0][1:], [0.025, 0.975]).tolist(),
        "p": p,
        "opposite_p": opposite_p,
        "effect": difference["effect"],
        "interval": difference["interval"],
    }


def _compute_agreement(tests: list[Record]) -> list[Record]:
    by_grouping: dict[str, dict[tuple[str, float], Record]] = {}
    for test in tests:
        by_grouping.setdefault(test["grouping"], {})[format_sae_key(test), test["dose"]] = test
    agreements = []
    for (first_grouping, first_tests), (second_grouping, second_tests) in itertools.combinations(
        by_grouping.items(), 2
    ):
        if test_pairs := [
            (first_tests[key], second_tests[key]) for key in first_tests if key in second_tests
        ]:
            features = [(set(a["features"]), set(b["features"])) for a, b in test_pairs]
            effects = np.array([(a["effect"], b["effect"]) for a, b in test_pairs]).T
            has_variance = len(test_pairs) > 2 and np.ptp(effects, axis=1).all()
            agreements.append(
                {
                    "groupings": [first_grouping, second_grouping],
                    "shared_features": float(np.mean([len(a & b) / len(a | b) for a, b in features])),
                    "correlation": float(np.corrcoef(effects[0], effects[1])[0, 1]) if has_variance else None,
                    "same_verdict": float(np.mean([a["verdict"] == b["verdict"] for a, b in test_pairs])),
                }
            )
    return agreements
