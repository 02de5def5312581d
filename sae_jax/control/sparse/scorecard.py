"""Scores a fit on the six axes, under each information condition, against random supports."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from sae_jax.config.control import AxesConfig, FitConfig
from sae_jax.control.sparse import axes
from sae_jax.control.sparse.candidates import Fit
from sae_jax.control.sparse.experiment import Experiment
from sae_jax.control.sparse.trial import Trial
from sae_jax.errors import UserError

type Entry = dict[str, Any]
RANDOM_SUPPORT_COUNTS = {"cpu": 5}
ACCELERATOR_RANDOM_SUPPORT_COUNT = 30
LOWER_IS_BETTER = ("reachability", "off_target_kl")


class Scorer:
    def __init__(
        self,
        experiment: Experiment,
        settings: FitConfig | None = None,
        config: AxesConfig | None = None,
        seed: int = 0,
    ) -> None:
        config = config or AxesConfig()
        task_defaults = {
            key: value for key, value in experiment.task.feedback.items() if getattr(config, key) is None
        }
        self._experiment, self._settings, self._seed = experiment, settings or FitConfig(), seed
        self._config = dataclasses.replace(config, **task_defaults)
        self._get_random_baseline = functools.cache(self._measure_random_supports)

    def score(self, fit: Fit) -> Entry:
        """Return the scores of `fit`. A non-finite value becomes None, with a reason in `null_reasons`."""
        experiment, candidates = self._experiment, self._experiment.means
        if not np.isfinite(fit.beta).all():
            raise UserError(
                "the fitted strengths are not finite: set model.dtype to float32, or raise fit.ridge"
            )
        trial, refit = experiment.fitting, experiment.refit_held_out(fit, self._settings)
        feedback_settings = axes.get_feedback_settings(
            self._config, trial.source, trial.gap, trial.compute_readout_changes([fit])[0]
        )
        conditions = {
            "fit": self._measure_all_axes(trial, fit, feedback_settings),
            "fixed_pair": self._measure_all_axes(experiment.held_out, fit, feedback_settings),
            "frozen": _measure_at_full_dose(experiment.frozen, [fit])[0],
            "refit": _measure_at_full_dose(experiment.held_out, [refit], reverse=False)[0],
        }
        (kl,) = experiment.off_target.compute_kl([fit])
        conditions["frozen"]["off_target_kl"] = axes.compute_mean(kl)
        fitted, held_out = conditions["fit"], conditions["fixed_pair"]
        energy = experiment.problem(self._settings).compute_energy(fit)
        entry = {
            "support": [candidates.get_name(candidate) for candidate in fit.support],
            "beta": fit.beta.tolist(),
            **{key: fitted[key]["value"] for key in ("reachability", "reversal", "spearman")},
            "progress": [estimate["value"] for estimate in fitted["progress"]],
            "feedback": fitted["feedback"],
            "off_target_kl": kl.tolist(),
            "held_out_reachability": held_out["reachability"]["value"],
            "recovery": {
                key: conditions[key]["recovery"]["value"] for key in ("refit", "fixed_pair", "frozen")
            },
            "energy": energy,
            "verdicts": self._decide_verdicts(held_out, kl, energy),
            "conditions": conditions,
            "feedback_settings": feedback_settings,
            "random_supports": self._compare_with_random(len(fit.support), conditions),
        }
        reasons = (
            {}
            if fitted["feedback"] is not None
            else {"feedback": "inapplicable to a readout of several numbers"}
        )
        return {**_replace_non_finite(entry, "", reasons), "null_reasons": reasons}

    def _measure_all_axes(self, trial: Trial, fit: Fit, feedback_settings: Entry) -> Entry:
        doses = self._config.doses
        progress, spearman = axes.measure_dose_response(
            trial.gap, trial.compute_readout_changes([fit.scale_strengths(dose) for dose in doses]), doses
        )

        def compute_readouts(doses: Sequence[float]) -> np.ndarray:
            return trial.source + trial.compute_readout_changes([fit.scale_strengths(dose) for dose in doses])

        feedback = (
            axes.measure_feedback(compute_readouts, **feedback_settings, max_updates=self._config.updates)
            if trial.gap.shape[1] == 1
            else None
        )
        return {
            **_measure_at_full_dose(trial, [fit])[0],
            "progress": progress,
            "spearman": spearman,
            "feedback": feedback,
        }

    def _decide_verdicts(self, held_out: Entry, kl: np.ndarray, energy: float) -> dict[str, str]:
        limits = self._config
        reachability, reversal, spearman = (
            held_out[key]["value"] for key in ("reachability", "reversal", "spearman")
        )
        # Exclude targets that are met at dose 0, which do not test the patch.
        hits = [loop["hit"] for loop in held_out["feedback"] or () if not loop["hit_at_dose_0"]]
        is_reached, is_kl_within_limit = (
            reachability <= limits.reachability,
            kl.mean() <= limits.off_target_kl,
        )
        passed = {
            "reachability": is_reached,
            "reversal": None if np.isnan(reversal) else reversal >= limits.reversal,
            "dose_response": spearman >= limits.spearman,
            "feedback": all(hits) if hits else None,
            "off_target_mean": is_kl_within_limit,
            "off_target_every_prompt": kl.max() <= limits.off_target_kl,
            "certificate": is_reached and is_kl_within_limit and energy <= self._settings.energy,
        }
        return {
            axis: "inapplicable" if has_passed is None else "pass" if has_passed else "fail"
            for axis, has_passed in passed.items()
        }

    def _measure_random_supports(self, support_size: int) -> dict[tuple[str, str], np.ndarray]:
        support_count = self._config.random_supports
        if support_count is None:
            support_count = RANDOM_SUPPORT_COUNTS.get(jax.default_backend(), ACCELERATOR_RANDOM_SUPPORT_COUNT)
        if not support_count or not support_size:
            return {}
        experiment, random = self._experiment, np.random.default_rng([self._seed, support_size])
        fits = [
            experiment.problem(self._settings).sample_random_fit(support_size, random)
            for _ in range(support_count)
        ]
        measured = {"fixed_pair": _measure_at_full_dose(experiment.held_out, fits)}
        measured["frozen"] = _measure_at_full_dose(experiment.frozen, fits, reverse=False)
        values_by_axis = {
            (condition, axis): np.array([entry[axis]["value"] for entry in entries])
            for condition, entries in measured.items()
            for axis in entries[0]
        }
        return {**values_by_axis, ("frozen", "off_target_kl"): experiment.off_target.compute_kl(fits).mean(1)}

    def _compare_with_random(self, support_size: int, conditions: Entry) -> Entry:
        comparison: Entry = {}
        for (condition, axis), values in self._get_random_baseline(support_size).items():
            fit_value = conditions[condition][axis]["value"]
            if axis == "recovery":
                beaten = np.abs(values - 1) > abs(fit_value - 1)
            else:
                beaten = values > fit_value if axis in LOWER_IS_BETTER else values < fit_value
            summary = {**axes.compute_mean(values), "beaten": int(beaten.sum()), "supports": len(values)}
            comparison.setdefault(condition, {})[axis] = summary
        return comparison


def _measure_at_full_dose(trial: Trial, fits: Sequence[Fit], reverse: bool = True) -> list[Entry]:
    entries = [
        {
            "reachability": axes.measure_reachability(trial.gap, readout_change),
            "recovery": axes.measure_recovery(trial.gap, readout_change),
        }
        for readout_change in trial.compute_readout_changes(fits)
    ]
    for entry, reversed_target in zip(
        entries, trial.compute_reversed_readouts(fits) if reverse else (), strict=False
    ):
        entry["reversal"] = axes.measure_reversal(trial.source, trial.target, reversed_target)
    return entries


def _replace_non_finite(value: Any, path: str, reasons: dict[str, str]) -> Any:
    if isinstance(value, dict):
        return {
            key: _replace_non_finite(item, f"{path}.{key}".lstrip("."), reasons)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [_replace_non_finite(item, path, reasons) for item in value]
    if isinstance(value, float) and not np.isfinite(value):
        reasons[path] = "undefined" if np.isnan(value) else "infinite"
        return None
    return value
