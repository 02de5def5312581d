"""Ablation against same-position controls, and against matched features."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from sae_jax.control.causal_test.evaluators import Ablation, Changes, Evaluator
from sae_jax.control.causal_test.inference import Measurements, compute_set_p_values, draw_until_settled
from sae_jax.control.causal_test.outcome import Outcome, build_rows, check_measurements, concatenate_changes
from sae_jax.control.causal_test.subjects import Subject, match_gram_matrix

KL_CONTROL_COUNT, KL_PROMPT_COUNT = 3, 10
"""A KL needs the whole vocabulary at every edited token, so it is measured on a sample."""
UNBALANCED_REASON = "the controls differ from the features by more than test.balance: test other features"


def measure_same_position(evaluator: Evaluator) -> Outcome:
    """Each control subtracts the feature's own activations, at the same tokens, along another decoder row."""
    plan, sign = evaluator.plan, evaluator.plan.settings.ablation_sign
    changes = _measure_subjects(evaluator, plan.ablation)
    rows = build_rows(evaluator, plan.ablation, changes, ("tested", "same_position"))
    if plan.design != "set":
        return Outcome([_check_ablation(evaluator, part) for part in changes], rows)
    reference_changes = _measure_subjects(evaluator, plan.reference)
    rows += build_rows(evaluator, plan.reference, reference_changes, ("reference", "reference_same_position"))
    tested = _check_ablation(evaluator, concatenate_changes(changes))
    reference = Measurements.from_changes(concatenate_changes(reference_changes), sign)
    notes = {
        "score": float(tested.scores.mean()),
        "reference_score": float(reference.scores.mean()),
        "reference_effect": reference.effect,
        "reference_count": len(plan.reference),
        "uniform_mean": float(reference.means[:, 0].mean()),
    }
    p_values = compute_set_p_values(tested.scores, reference.scores, plan.seed)
    return Outcome([dataclasses.replace(tested, notes=tested.notes | notes, p_values=p_values)], rows)


def measure_matched(evaluator: Evaluator) -> Outcome:
    """Each control is another feature, which is ablated where it fires itself."""
    plan = evaluator.plan
    changes = _measure_own_ablations(evaluator, plan.matched)
    is_balanced = max(map(abs, plan.balance.values())) <= plan.settings.balance
    measurements = _check_ablation(
        evaluator, concatenate_changes(changes), None if is_balanced else UNBALANCED_REASON
    )
    return Outcome([measurements], build_rows(evaluator, plan.matched, changes, ("tested", "matched")))


def measure_generic_damage(evaluator: Evaluator) -> dict[str, float | None]:
    """Return figures that decide nothing: random features, random directions, and the size of the edits."""
    plan, lens, random = evaluator.plan, evaluator.lens, np.random.default_rng(evaluator.plan.seed)
    subjects = plan.ablation or plan.matched
    tested = [_make_ablation(evaluator, subject, 0) for subject in subjects]
    controls = [
        _make_ablation(evaluator, subject, 1 + index)
        for subject in plan.ablation
        for index in range(min(KL_CONTROL_COUNT, len(subject.controls)))
    ]
    random_directions = [
        edit._replace(directions=match_gram_matrix(random.standard_normal(rows.shape), rows))
        for subject, edit in zip(subjects, tested, strict=True)
        for rows in [subject.get_rows(lens, 0)]
    ]

    def measure_kl(edits: list[Ablation]) -> float | None:
        sample = [edit._replace(prompts=edit.prompts[:KL_PROMPT_COUNT]) for edit in edits]
        return evaluator.measure_ablation_kl(sample) if edits else None

    figures = {
        "directions_mean": _compute_mean(evaluator.measure_ablations(random_directions)),
        "tested_kl": measure_kl(tested),
        "controls_kl": measure_kl(controls),
    }
    if plan.uniform:
        changes = _measure_own_ablations(evaluator, [Subject([feature], []) for feature in plan.uniform])
        figures["uniform_mean"] = _compute_mean(concatenate_changes(changes))
    return figures


def _make_ablation(evaluator: Evaluator, subject: Subject, variant: int) -> Ablation:
    rows = subject.get_rows(evaluator.lens, variant)
    directions = match_gram_matrix(rows, subject.get_rows(evaluator.lens, 0)) if variant else rows
    return Ablation(subject.features, directions, evaluator.select_prompts(subject.features))


def _measure_subjects(evaluator: Evaluator, subjects: Sequence[Subject]) -> list[Changes]:
    def measure(requests: list[tuple[int, int]]) -> Changes:
        return evaluator.measure_ablations(
            [_make_ablation(evaluator, subjects[index], variant) for index, variant in requests]
        )

    return draw_until_settled(
        subjects, measure, evaluator.plan.settings.alpha, evaluator.plan.smallest_effect
    )


def _measure_own_ablations(evaluator: Evaluator, subjects: Sequence[Subject]) -> list[Changes]:
    edits = [
        Ablation(
            features, subject.get_rows(evaluator.lens, variant), evaluator.select_matched_prompts(*features)
        )
        for subject in subjects
        for variant in range(1 + len(subject.controls))
        for features in [subject.get_variant(variant)]
    ]
    sums, counts = (
        part.reshape(len(subjects), 1, -1, part.shape[1]) for part in evaluator.measure_ablations(edits)
    )
    return [*map(Changes, sums, counts, strict=True)]


def _check_ablation(
    evaluator: Evaluator, changes: Changes, invalid_reason: str | None = None
) -> Measurements:
    prompt_key = "test.steering_prompts" if evaluator.plan.judge else "test.fires_on"
    sign = evaluator.plan.settings.ablation_sign
    return check_measurements(evaluator, changes, sign, prompt_key, (invalid_reason, None))


def _compute_mean(changes: Changes) -> float:
    return float((np.nansum(changes.sums, -1) / np.maximum(changes.counts.sum(-1), 1)).mean())
