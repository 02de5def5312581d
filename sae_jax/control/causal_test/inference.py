"""From measured changes to p-values, intervals and verdicts."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import scipy.stats
from jaxtyping import Float

from sae_jax import stats
from sae_jax.control import decision
from sae_jax.control.causal_test.evaluators import Changes
from sae_jax.control.causal_test.subjects import Subject

FIRST_VARIANT_COUNT = 10


@dataclasses.dataclass(frozen=True)
class Measurements:
    """One test's per-prompt sums. Variant 0 is the tested feature, and the others are its controls."""

    sums: Float[np.ndarray, "features variants prompts"]
    counts: Float[np.ndarray, "features variants prompts"]
    sign: int
    notes: dict[str, Any] = dataclasses.field(default_factory=dict)
    p_values: tuple[float, float] | None = None
    """P-values for the planned and the opposite sign, if the test is not a rank test among controls."""
    invalid_reason: str | None = None
    no_null_reason: str | None = None
    """See `decide_verdict` for both."""

    @classmethod
    def from_changes(cls, changes: Changes, sign: int, **fields: Any) -> Measurements:
        """A judge's missing score counts as no change."""
        return cls(np.nan_to_num(changes.sums), changes.counts, sign, **fields)

    @property
    def means(self) -> Float[np.ndarray, "features variants"]:
        return self.sums.sum(2) / np.maximum(self.counts.sum(2), 1)

    @property
    def effect(self) -> float:
        return float((self.means[:, 0] - self.means[:, 1:].mean(1)).mean())

    @property
    def prompt_count(self) -> int:
        """The fewest prompts on which a tested feature was measured."""
        return int((self.counts[:, 0] > 0).sum(1).min())

    @property
    def scores(self) -> Float[np.ndarray, " features"]:
        """The fraction of its controls that each feature beats in the planned direction. Ties count half."""
        return (scipy.stats.rankdata(self.sign * self.means, axis=1)[:, 0] - 1) / (self.sums.shape[1] - 1)

    @property
    def is_paired(self) -> bool:
        """Whether it is one subject, whose controls were measured on the same prompts."""
        return len(self.counts) == 1 and bool((self.counts == self.counts[:, :1]).all())

    def compute_paired_variances(self) -> tuple[float, float]:
        """Return the variance of `effect` that is due to the choice of prompts, and of controls."""
        is_measured = self.counts[0, 0] > 0
        sums, counts = self.sums[0][:, is_measured], self.counts[0, 0, is_measured]
        residuals = (sums[0] - sums[1:].mean(0) - self.effect * counts) / counts.mean()
        control_means = self.means[0, 1:]
        return (
            float(residuals @ residuals / max(len(counts) * (len(counts) - 1), 1)),
            float(control_means.var() / max(len(control_means) - 1, 1)),
        )

    def compute_interval(self, random: np.random.Generator) -> list[float]:
        """Return the 95% interval of `effect`."""
        if not self.is_paired:
            return stats.compute_difference_interval(self.sums, self.counts, random)
        margin = self.compute_margin(sum(self.compute_paired_variances()))
        return [self.effect - margin, self.effect + margin]

    def compute_margin(self, variance: float) -> float:
        degrees_of_freedom = max(min(self.prompt_count, self.sums.shape[1] - 1) - 1, 1)
        return float(scipy.stats.t.ppf(0.975, degrees_of_freedom)) * variance**0.5


def draw_until_settled(
    subjects: Sequence[Subject],
    measure: Callable[[list[tuple[int, int]]], Changes],
    alpha: float,
    smallest_effect: float,
) -> list[Changes]:
    """Measure each subject's variants in growing batches, until more controls could change no verdict.

    `measure` takes (subject index, variant) pairs. Each result has the shape [1, variants, prompts].
    """
    parts: list[list[tuple[np.ndarray, np.ndarray]]] = [[] for _ in subjects]

    def stack_changes(index: int) -> Changes:
        return Changes(*(np.array(rows)[None] for rows in zip(*parts[index], strict=True)))

    def is_settled(index: int) -> bool:
        measured, variant_count = (
            Measurements.from_changes(stack_changes(index), 1),
            1 + len(subjects[index].controls),
        )
        (means,) = measured.means
        if len(means) == variant_count:
            return True
        if min((means >= means[0]).sum(), (means <= means[0]).sum()) / variant_count <= alpha:
            return False
        # Neither sign can pass, but more controls might narrow the interval to a null.
        variances, slack = measured.compute_paired_variances(), smallest_effect - abs(measured.effect)
        return not measured.compute_margin(variances[0]) < slack <= measured.compute_margin(sum(variances))

    undecided, start, stop = list(range(len(subjects))), 0, FIRST_VARIANT_COUNT
    while undecided:
        requests = [
            (index, variant)
            for index in undecided
            for variant in range(start, min(stop, 1 + len(subjects[index].controls)))
        ]
        for (index, _), *row in zip(requests, *measure(requests), strict=True):
            parts[index].append(tuple(row))
        undecided, start, stop = [index for index in undecided if not is_settled(index)], stop, 2 * stop
    return [*map(stack_changes, range(len(subjects)))]


def compute_set_p_values(
    scores: Float[np.ndarray, " features"], reference: Float[np.ndarray, " others"], seed: int
) -> tuple[float, float]:
    """Return the permutation p of a mean score above that of `reference`, and of one below it."""
    greater, less = (
        scipy.stats.permutation_test(
            (scores, reference), lambda first, _, axis: first.mean(axis), alternative=side, rng=seed
        ).pvalue
        for side in ("greater", "less")
    )
    return float(greater), float(less)


def decide_tests(
    measurements: Sequence[Measurements],
    alpha: float,
    random: np.random.Generator,
    smallest_effect: float = decision.SMALLEST_EFFECT_NATS,
) -> list[dict[str, Any]]:
    """Return each test's verdict and statistics. Ranks decide a pass, and the interval decides a null."""
    p_values = [
        item.p_values
        or (stats.compute_rank_p(item.sign * item.means), stats.compute_rank_p(-item.sign * item.means))
        for item in measurements
    ]
    planned_p_values, opposite_p_values = zip(*p_values, strict=True)
    tests = []
    for item, p, corrected_p, opposite_p in zip(
        measurements,
        planned_p_values,
        stats.apply_holm_correction(planned_p_values),
        stats.apply_holm_correction(opposite_p_values),
        strict=True,
    ):
        tested_means, control_means = item.means[:, 0], item.means[:, 1:]
        beaten_counts = stats.count_controls_beaten(tested_means, control_means, item.sign)
        interval = item.compute_interval(random)
        verdict = decision.decide_verdict(
            corrected_p,
            opposite_p,
            item.effect,
            interval,
            alpha=alpha,
            smallest_effect=smallest_effect,
            invalid_reason=item.invalid_reason,
            no_null_reason=item.no_null_reason,
            undecided_reason=_suggest_remedy(item, interval, p <= alpha, smallest_effect),
        )
        tests.append(
            {
                **verdict,
                "p": corrected_p,
                "uncorrected_p": p,
                "effect": item.effect,
                "interval": interval,
                "expected_sign": item.sign,
                "tested_mean": float(tested_means.mean()),
                "controls_mean": float(control_means.mean()),
                "controls_beaten": float(beaten_counts.mean() / control_means.shape[1]),
                "control_count": control_means.shape[1],
                "prompt_count": item.prompt_count,
                "by_feature": {"tested": tested_means.tolist(), "controls": control_means.mean(1).tolist()},
                **({"control_means": control_means[0].tolist()} if len(tested_means) == 1 else {}),
                **item.notes,
            }
        )
    return tests


def _suggest_remedy(
    measured: Measurements, interval: Sequence[float], passes_uncorrected: bool, smallest_effect: float
) -> str:
    """Return why a test is neither a pass nor a null, and what would settle it."""
    if passes_uncorrected:
        return "it passes only before the correction for several tests: test it alone, on new prompts"
    slack, margin = smallest_effect - abs(measured.effect), (interval[1] - interval[0]) / 2
    if slack > 0 and measured.is_paired:
        # The margin shrinks with the root of the prompts.
        prompt_count = float(f"{math.ceil(measured.prompt_count * (margin / slack) ** 2):.2g}")
        return (
            f"the interval allows an effect of {smallest_effect:g}: if the estimate holds, about "
            f"{max(prompt_count, measured.prompt_count + 1):,.0f} prompts in place of "
            f"{measured.prompt_count} would give a null"
        )
    if len(measured.sums) > 1:
        return (
            f"the interval allows an effect of {smallest_effect:g}, and the features differ: "
            "test the strongest few alone on new prompts, or give more prompts"
        )
    if slack > 0 or interval[0] <= 0 <= interval[1]:
        return (
            f"the effect varies too much between prompts: give about {4 * measured.prompt_count} of one kind"
        )
    return (
        f"the effect exceeds {smallest_effect:g}, but some controls do as much, which more prompts will not "
        "change: read a narrower answer against a foil, or ablate related features jointly"
    )
