"""Steering at a calibrated dose against other decoder rows, and movement between languages."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from sae_jax import stats
from sae_jax.control.causal_test.evaluators import Changes, Evaluator, Steering
from sae_jax.control.causal_test.inference import Measurements, draw_until_settled
from sae_jax.control.causal_test.outcome import Outcome, build_rows, check_measurements

PROMPT_KEY = "test.steering_prompts"


def calibrate_doses(
    neutral: Evaluator, edits: Sequence[Steering]
) -> tuple[Float[np.ndarray, " edits"], Float[np.ndarray, " edits"]]:
    """Return each edit's largest dose within `kl_budget`, or 0, and its KL. KL must rise with the dose."""
    settings = neutral.plan.settings
    doses, kl = np.array([0, *sorted(settings.doses)]), np.zeros(len(edits))
    low, high = np.zeros(len(edits), int), np.full(len(edits), len(doses))
    while len(undecided := np.flatnonzero(high - low > 1)):
        middle = (low + high)[undecided] // 2
        effects = neutral.compare_steered_predictions(
            [
                _scale_edit(edits[index], dose)
                for index, dose in zip(undecided.tolist(), doses[middle], strict=True)
            ]
        )
        is_within = (middle_kl := effects.compute_means(effects.kl)) <= settings.kl_budget
        low[undecided[is_within]], kl[undecided[is_within]] = middle[is_within], middle_kl[is_within]
        high[undecided[~is_within]] = middle[~is_within]
    return doses[low], kl


def measure_steering(evaluator: Evaluator, neutral: Evaluator, language: str) -> dict[str, Outcome]:
    """Return the steering test and, if it is planned, the movement test, by kind."""
    plan, subjects = evaluator.plan, evaluator.plan.steering
    doses: list[list[float]] = [[] for _ in subjects]
    kl: list[list[float]] = [[] for _ in subjects]
    marked_changes: list[Float[np.ndarray, "prompts features"]] = []

    def measure(requests: list[tuple[int, int]]) -> Changes:
        edits = [
            Steering(
                [feature.sae for feature in subjects[index].features],
                subjects[index].get_rows(evaluator.lens, variant) * np.c_[subjects[index].amounts[variant]],
            )
            for index, variant in requests
        ]
        edit_doses, edit_kl = calibrate_doses(neutral, edits)
        for (index, _), dose, value in zip(requests, edit_doses.tolist(), edit_kl.tolist(), strict=True):
            doses[index].append(dose)
            kl[index].append(value)
        edits = [*map(_scale_edit, edits, edit_doses, strict=True)]
        if plan.readout.is_users:
            return evaluator.measure_steering(edits)
        tested_marks = [subject.marks[language][0] for subject in subjects]
        marks = [[subjects[index].marks[language][variant], *tested_marks] for index, variant in requests]
        effects = evaluator.compare_steered_predictions(edits, np.array(marks))
        marked_changes.extend(effects.marked[[not variant for _, variant in requests], :, 1:])
        return Changes(effects.marked[..., 0], effects.token_counts)

    if len(subjects) == 1:
        (changes,) = draw_until_settled(subjects, measure, plan.settings.alpha, plan.smallest_effect)
    else:
        variant_count = 1 + min(len(subject.controls) for subject in subjects)
        measured = measure(
            [(index, variant) for index in range(len(subjects)) for variant in range(variant_count)]
        )
        changes = Changes(*(part.reshape(len(subjects), variant_count, -1) for part in measured))
    tested_doses, kl_table = [values[0] for values in doses], np.array(kl)
    notes = {
        "doses": tested_doses,
        "tested_kl": float(kl_table[:, 0].mean()),
        "controls_kl": float(kl_table[:, 1:].mean()),
    }
    sign = -plan.settings.ablation_sign if plan.readout.is_users else 1
    reasons = _check_doses(tested_doses)
    steering = check_measurements(evaluator, changes, sign, PROMPT_KEY, reasons, notes=notes)
    parts = [Changes(sums[None], counts[None]) for sums, counts in zip(*changes, strict=True)]
    outcomes = {
        "steering": Outcome([steering], build_rows(evaluator, subjects, parts, ("tested", "control"), doses))
    }
    if ("movement", language) in plan.tests:
        outcomes["movement"] = Outcome([_compare_marks(np.array(marked_changes), steering, plan.seed)], [])
    return outcomes


def _scale_edit(edit: Steering, dose: float) -> Steering:
    return edit._replace(vectors=dose * edit.vectors)


def _check_doses(doses: Sequence[float]) -> tuple[str | None, str | None]:
    """Return `invalid_reason` and `no_null_reason`. A feature whose dose is 0 was not steered."""
    reason = (
        f"no dose is within test.kl_budget for {doses.count(0)} of {len(doses)} features: "
        "add smaller test.doses"
    )
    return None if any(doses) else reason, None if all(doses) else reason


def _compare_marks(
    changes: Float[np.ndarray, "steered prompts marked"], steering: Measurements, seed: int
) -> Measurements:
    """Test whether each feature raises its own marks more than the other tested features raise them."""
    indices, token_counts = np.arange(len(changes)), steering.counts[:, 0]
    # Rotate so that, for each feature's marks, the other features are its controls.
    steered_indices = (indices[:, None] + indices[None]) % len(indices)
    matrix = changes.sum(1) / np.maximum(token_counts.sum(1, keepdims=True), 1)
    planned_p, opposite_p = (
        stats.compute_diagonal_p(sign * matrix, np.random.default_rng(seed)) for sign in (1, -1)
    )
    return Measurements(
        changes[steered_indices, :, indices[:, None]],
        token_counts[steered_indices],
        1,
        {"matrix": matrix.tolist()},
        (planned_p, opposite_p),
        steering.invalid_reason,
        steering.no_null_reason,
    )
