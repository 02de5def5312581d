"""Runs a plan: ablation and calibrated steering of its features and their controls."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from sae_jax.control.causal_test.ablation import (
    measure_generic_damage,
    measure_matched,
    measure_same_position,
)
from sae_jax.control.causal_test.evaluators import Evaluator
from sae_jax.control.causal_test.inference import Measurements, decide_tests
from sae_jax.control.causal_test.judged import JudgedEvaluator
from sae_jax.control.causal_test.outcome import Outcome, Row
from sae_jax.control.causal_test.steering import measure_steering
from sae_jax.control.judges.verdicts import CachedJudge
from sae_jax.control.plan import Plan
from sae_jax.probing.lens import Lens
from sae_jax.runtime.progress import create_progress_bar

type Test = dict[str, Any]

VERDICT_PRECEDENCE = ("beyond_controls", "opposite_sign", "inconclusive", "null")
"""A few features together get the first of these that any of them has."""
UNMATCHED_TEST = {
    "verdict": "inconclusive",
    "reason": "too few other features are like these in firing rate, size and context, as is usual for large "
    "features: rely on the same-position controls, or give prompts of more kinds",
    **dict.fromkeys(("p", "effect", "interval", "tested_mean", "controls_mean", "controls_beaten")),
}


def run_plan(lens: Lens, plan: Plan, judge: CachedJudge | None = None) -> tuple[list[Test], list[Row]]:
    """Return each test's result, and one row per edit and prompt. `judge` is needed if the plan has one."""
    results, rows = compute_results(lens, plan, judge)
    return results["tests"], rows


def compute_results(
    lens: Lens, plan: Plan, judge: CachedJudge | None = None
) -> tuple[dict[str, Any], list[Row]]:
    """Return the content of results.json, and the rows of rows.csv."""
    outcomes, matched, generic_damage = _measure_languages(lens, plan, judge)
    random = np.random.default_rng(plan.seed)
    decide = functools.partial(
        decide_tests, alpha=plan.settings.alpha, random=random, smallest_effect=plan.smallest_effect
    )
    decided = iter(decide([item for key in plan.tests for item in outcomes[key].measurements]))
    labels = [
        {**lens.identify_feature(feature), "tokens": tokens}
        for feature, tokens in zip(plan.feature_ids, plan.feature_tokens, strict=True)
    ]
    tests, feature_results, rows = [], [], []
    for kind, language in plan.tests:
        measurements, test_rows = outcomes[kind, language]
        parts, name = list(itertools.islice(decided, len(measurements))), _name_test(kind, language)
        tests.append(name | _merge_tests(parts) | (generic_damage[language] if kind == "ablation" else {}))
        rows += [{"test": name["name"], **row} for row in test_rows]
        if kind == "ablation" and plan.design != "group":
            by_feature = parts if len(parts) == len(labels) else _split_set(measurements[0], random)
            feature_results += [
                {**label, "language": language, **part}
                for label, part in zip(labels, by_feature, strict=True)
            ]
    matched_tests = []
    if plan.design not in ("vector", "matched"):
        parts = decide([item.measurements[0] for item in matched.values()]) if matched else []
        for language, part in zip(plan.prompts, parts or itertools.repeat(UNMATCHED_TEST), strict=False):
            matched_tests.append(_name_test("ablation", language) | part)
        rows += [{"test": f"matched_{name}", **row} for name, item in matched.items() for row in item.rows]
    stored = plan.to_json()
    results = {
        "plan_hash": plan.hash,
        "tests": tests,
        "feature_results": feature_results,
        "matched_control_tests": matched_tests,
        **{key: stored[key] for key in ("layer", "features", "design", "left_out", "balance", "settings")},
        "feature_labels": labels,
        "unmatched": [labels[plan.feature_ids.index(feature)] for feature in plan.unmatched],
        "readout": plan.readout.kind,
        "has_foils": any(foil for _, foil in plan.readout.answers.values()),
        "controls_per_feature": len((plan.ablation or plan.matched)[0].controls),
        "prompts": len(next(iter(plan.prompts.values()))),
    }
    return results, rows


def void_verdicts(results: dict[str, Any], reason: str) -> None:
    for test in (*results["tests"], *results["feature_results"], *results["matched_control_tests"]):
        if test["verdict"]:
            test |= {"verdict": "inconclusive", "reason": reason}


def _measure_languages(
    lens: Lens, plan: Plan, judge: CachedJudge | None
) -> tuple[dict[tuple[str, str], Outcome], dict[str, Outcome], dict[str, dict[str, float | None]]]:
    """Return the planned tests by kind and language, and by language the matched row and generic damage."""
    matched: dict[str, Outcome] = {}
    outcomes, generic_damage = {}, {}
    make_evaluator = functools.partial(JudgedEvaluator, judge=judge) if judge else Evaluator
    with create_progress_bar("testing", len(plan.prompts) * (1 + bool(plan.steering)), "test") as bar:
        for language, texts in plan.prompts.items():
            evaluator = make_evaluator(lens, plan, texts)
            if plan.design == "matched":
                outcomes["ablation", language] = measure_matched(evaluator)
            else:
                outcomes["ablation", language] = measure_same_position(evaluator)
                matched |= {language: measure_matched(evaluator)} if plan.matched else {}
            generic_damage[language] = measure_generic_damage(evaluator)
            bar.update()
            if plan.steering:
                evaluator = make_evaluator(lens, plan, texts[: plan.settings.steering_prompts])
                by_kind = measure_steering(evaluator, Evaluator(lens, plan, plan.neutral[language]), language)
                outcomes |= {(kind, language): outcome for kind, outcome in by_kind.items()}
                bar.update()
    return outcomes, matched, generic_damage


def _name_test(kind: str, language: str) -> Test:
    return {"name": f"{kind}_{language}", "kind": kind, "language": language}


def _merge_tests(parts: Sequence[Test]) -> Test:
    """Merge a few features' tests: the verdict and p of the first by precedence, and the mean figures."""
    if len(parts) == 1:
        return parts[0]
    first = min(parts, key=lambda part: (VERDICT_PRECEDENCE.index(part["verdict"]), part["p"]))
    mean_keys = ("effect", "interval", "tested_mean", "controls_mean", "controls_beaten")
    return {
        **{key: value for key, value in first.items() if key != "control_means"},
        **{key: np.mean([part[key] for part in parts], axis=0).tolist() for key in mean_keys},
        "by_feature": {side: [part["by_feature"][side][0] for part in parts] for side in first["by_feature"]},
    }


def _split_set(measured: Measurements, random: np.random.Generator) -> list[Test]:
    """Describe each feature of a set. It has too few controls for a verdict of its own."""
    parts = (
        Measurements(sums[None], counts[None], measured.sign)
        for sums, counts in zip(measured.sums, measured.counts, strict=True)
    )
    return [
        {
            "verdict": None,
            "p": None,
            "effect": part.effect,
            "interval": part.compute_interval(random),
            "tested_mean": float(part.means[0, 0]),
            "controls_mean": float(part.means[0, 1:].mean()),
            "controls_beaten": float(part.scores[0]),
            "control_count": part.sums.shape[1] - 1,
            "prompt_count": part.prompt_count,
        }
        for part in parts
    ]
