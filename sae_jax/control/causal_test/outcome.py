"""The measurements of one kind of test in one language, with the rows of rows.csv."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from sae_jax.control import decision
from sae_jax.control.causal_test.evaluators import Changes, Evaluator
from sae_jax.control.causal_test.inference import Measurements
from sae_jax.control.causal_test.subjects import Subject

type Row = dict[str, Any]


class Outcome(NamedTuple):
    measurements: list[Measurements]
    """One for each test in the family of Holm's correction."""
    rows: list[Row]


def concatenate_changes(parts: Sequence[Changes]) -> Changes:
    return Changes(*map(np.concatenate, zip(*parts, strict=True)))


def check_measurements(
    evaluator: Evaluator,
    changes: Changes,
    sign: int,
    prompt_key: str,
    reasons: tuple[str | None, str | None] = (None, None),
    **fields: Any,
) -> Measurements:
    """Attach why the test is invalid or can give no null. `prompt_key` limits its number of prompts."""
    invalid_reason, no_null_reason = evaluator.check_changes(changes, sign)
    prompt_count = Measurements.from_changes(changes, sign).prompt_count
    measurements = Measurements.from_changes(
        changes,
        sign,
        invalid_reason=invalid_reason or reasons[0],
        no_null_reason=no_null_reason or reasons[1] or decision.check_prompt_count(prompt_count, prompt_key),
        **fields,
    )
    if evaluator.plan.judge:
        measurements.notes["missing_verdicts"] = int(np.isnan(changes.sums).sum())
    return measurements


def build_rows(
    evaluator: Evaluator,
    subjects: Sequence[Subject],
    changes: Sequence[Changes],
    roles: tuple[str, str],
    doses: Sequence[Sequence[float]] | None = None,
) -> list[Row]:
    """Return a row for each variant and prompt. `roles` names variant 0, and then the controls."""
    rows = []
    for index, (subject, ((sums,), (counts,))) in enumerate(zip(subjects, changes, strict=True)):
        names = [
            " ".join(str(feature.latent) for feature in subject.get_variant(variant))
            for variant in range(len(sums))
        ]
        labels = [int(name) if name.isdigit() else name for name in names]
        layer = evaluator.lens.layers[subject.features[0].sae]
        rows += [
            {
                "feature": labels[variant],
                "role": roles[variant > 0],
                "stands_for": labels[0],
                "layer": layer,
                "dose": doses and doses[index][variant],
                "tokens": int(counts[variant, prompt]),
                "effect": float(sums[variant, prompt] / counts[variant, prompt]),
                "prompt": evaluator.texts[prompt],
            }
            for variant, prompt in np.argwhere((counts > 0) & ~np.isnan(sums)).tolist()
        ]
    return rows
