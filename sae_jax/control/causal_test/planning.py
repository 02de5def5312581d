"""Chooses a plan's features, and draws their controls."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Bool

from sae_jax.config.studies import PlannedTestConfig
from sae_jax.control.causal_test.subjects import SteeringSubject, Subject
from sae_jax.control.causal_test.survey import FeatureSurvey
from sae_jax.control.matching import MIN_CONTROL_COUNT, compute_correlations, count_controls, match_controls
from sae_jax.errors import UserError
from sae_jax.probing.lens import FeatureId

type Design = Literal["each", "group", "set", "vector", "matched"]
"""What gets a verdict. In `matched`, the design of formats 1 to 3, matched controls decide."""

DEFAULT_FEATURE_COUNT, MAX_LONE_FEATURE_COUNT = 30, 5
REFERENCE_FEATURE_COUNT, SET_CONTROL_COUNT, UNIFORM_FEATURE_COUNT = 30, 9, 10


class MatchedRow(NamedTuple):
    subjects: list[Subject]
    unmatched: list[FeatureId]
    balance: dict[str, float]


def get_default_feature_count(is_attributed: bool, is_group: bool) -> int:
    """The strongest few features of an attribution are worth a verdict each."""
    return (10 if is_group else 3) if is_attributed else DEFAULT_FEATURE_COUNT


def count_rank_controls(test_count: int, alpha: float) -> int:
    """Return enough controls that one of them may beat the feature, and its corrected p still pass."""
    return max(MIN_CONTROL_COUNT, math.ceil(round(2 * test_count / alpha, 6)) - 1)


class Planner:
    def __init__(self, survey: FeatureSurvey, settings: PlannedTestConfig, seed: int) -> None:
        self._survey, self._settings, self._random = survey, settings, np.random.default_rng(seed)
        self._correlated: dict[tuple[int, FeatureId], Bool[np.ndarray, " latents"]] = {}

    def select_features(
        self, candidates: Sequence[FeatureId]
    ) -> tuple[Design, list[FeatureId], dict[FeatureId, str]]:
        """Return the design, the features to test, and why each skipped candidate cannot be tested."""
        settings = self._settings
        if settings.ablate_jointly:
            features = list(candidates[: settings.features or DEFAULT_FEATURE_COUNT])
            if reason := self._check_firing(self._survey.count_joint_firing_prompts(features)):
                raise UserError(f"the group {reason}: give more prompts, or others")
            return "group", features, {}
        features, left_out = self._filter_candidates(candidates, keeps_correlated=True)
        if len(features) > MAX_LONE_FEATURE_COUNT:
            features, left_out = self._filter_candidates(candidates, keeps_correlated=False)
        if not features:
            feature, reason = next(iter(left_out.items()))
            raise UserError(
                f"no chosen feature can be tested; feature {self.format_feature(feature)} {reason}: "
                "give more prompts, or others"
            )
        return "each" if len(features) <= MAX_LONE_FEATURE_COUNT else "set", features, left_out

    def format_feature(self, feature: FeatureId) -> str:
        lens = self._survey.lens
        return f"{lens.layers[feature.sae]}:{feature.latent}" if len(lens.saes) > 1 else str(feature.latent)

    def draw_controls(
        self,
        groups: Sequence[Sequence[FeatureId]],
        control_count: int,
        tested: Sequence[FeatureId],
        needs_marks: bool = False,
    ) -> list[Subject]:
        """Give each group up to `control_count` controls: live latents that are not among `tested`."""
        get_mask = self._survey.get_marking_mask if needs_marks else self._survey.get_live_mask
        masks, subjects = {sae: get_mask(sae) for sae in {sae for group in groups for sae, _ in group}}, []
        for group in groups:
            pools = {sae: self._shuffle_latents(masks[sae], sae, [*tested, *group]) for sae, _ in group}
            if min(map(len, pools.values())) < len(group):
                raise UserError("too few other features fire to serve as controls: give more prompts")
            count = min(control_count, *map(len, pools.values()))
            # Equally spaced offsets into one permutation give distinct rows within each control.
            columns = [
                np.roll(pools[sae], -(len(pools[sae]) // len(group)) * member)[:count]
                for member, (sae, _) in enumerate(group)
            ]
            subjects.append(Subject(list(group), np.column_stack(columns).tolist()))
        return subjects

    def draw_other_features(self, tested: Sequence[FeatureId], count: int) -> list[FeatureId]:
        """Draw up to `count` testable features, from the SAEs of `tested` in the same proportions."""
        pools = {
            sae: self._shuffle_latents(self._get_comparable_mask(sae, tested), sae, tested)
            for sae in dict.fromkeys(sae for sae, _ in tested)
        }
        saes = (tested[index * len(tested) // count].sae for index in range(count))
        return [FeatureId(sae, pools[sae].pop()) for sae in saes if pools[sae]]

    def add_doses(self, subject: Subject, needs_marks: bool) -> SteeringSubject:
        """At dose 1, a control's edit has the norm of the feature's own at its largest activation."""
        survey, variants = self._survey, range(1 + len(subject.controls))
        norms = np.array([np.linalg.norm(subject.get_rows(survey.lens, index), axis=1) for index in variants])
        amounts = np.array([*map(survey.get_maximum, subject.features)]) * norms[0] / np.maximum(norms, 1e-12)
        marks = {
            language: [survey.find_marks(subject.get_variant(index), language) for index in variants]
            for language in survey.languages * needs_marks
        }
        rounded = [[float(f"{amount:.3g}") for amount in row] for row in amounts]
        return SteeringSubject(subject.features, subject.controls, rounded, marks)

    def match_features(self, tested: Sequence[FeatureId]) -> MatchedRow:
        """Leave out the worst matched feature until the others' controls are within `test.balance`."""
        survey = self._survey
        is_finite = {sae: np.isfinite(survey.get_covariates(sae)).all(1) for sae, _ in tested}
        pools = {
            sae: np.flatnonzero(mask & self._get_comparable_mask(sae, tested)).tolist()
            for sae, mask in is_finite.items()
        }
        features = [
            item
            for item in tested
            if is_finite[item.sae][item.latent]
            and survey.firing_counts[item.sae][item.latent] >= self._settings.fires_on
        ]
        while features:
            subjects, differences = self._match_by_sae(features, pools)
            if np.abs(balance := differences.mean(0)).max() <= self._settings.balance:
                names = dict(zip(survey.covariate_names, balance.round(3).tolist(), strict=True))
                return MatchedRow(subjects, [item for item in tested if item not in features], names)
            worst = np.abs(balance).argmax()
            features.pop((differences[:, worst] * np.sign(balance[worst])).argmax())
        return MatchedRow([], list(tested), {})

    def _match_by_sae(
        self, features: list[FeatureId], pools: dict[int, list[int]]
    ) -> tuple[list[Subject], np.ndarray]:
        """Also return each feature's standardised differences: infinite if its pool is too small."""
        subjects, count = [Subject([feature], []) for feature in features], count_controls(len(features))
        differences = np.full((len(features), len(self._survey.covariate_names)), np.inf)
        for sae, pool in pools.items():
            indices = [index for index, feature in enumerate(features) if feature.sae == sae]
            if indices and len(pool) >= count * len(indices):
                latents = [features[index].latent for index in indices]
                controls, differences[indices] = match_controls(
                    self._survey.get_covariates(sae), latents, pool, count
                )
                for index, row in zip(indices, controls[..., None].tolist(), strict=True):
                    subjects[index] = dataclasses.replace(subjects[index], controls=row)
        return subjects, differences

    def _filter_candidates(
        self, candidates: Sequence[FeatureId], keeps_correlated: bool
    ) -> tuple[list[FeatureId], dict[FeatureId, str]]:
        features: list[FeatureId] = []
        left_out: dict[FeatureId, str] = {}
        for feature in candidates:
            if len(features) == (self._settings.features or DEFAULT_FEATURE_COUNT):
                break
            reason = self._check_firing(self._survey.firing_counts[feature.sae][feature.latent])
            if not (reason or keeps_correlated):
                twins = (
                    item for item in features if self._find_correlated(feature.sae, item)[feature.latent]
                )
                reason = next(
                    (f"correlates with feature {self.format_feature(item)}" for item in twins), None
                )
            if reason:
                left_out[feature] = reason
            else:
                features.append(feature)
        return features, left_out

    def _check_firing(self, prompt_count: int) -> str | None:
        if prompt_count >= self._settings.fires_on:
            return None
        return f"fires on {prompt_count} test prompts, and test.fires_on is {self._settings.fires_on}"

    def _find_correlated(self, sae: int, feature: FeatureId) -> Bool[np.ndarray, " latents"]:
        if (sae, feature) not in self._correlated:
            codes = self._survey.get_codes
            activations = codes(feature.sae)[:, [feature.latent]].toarray().ravel()
            self._correlated[sae, feature] = (
                compute_correlations(codes(sae), activations) > self._settings.correlation
            )
        return self._correlated[sae, feature]

    def _get_comparable_mask(self, sae: int, tested: Sequence[FeatureId]) -> Bool[np.ndarray, " latents"]:
        """Return the testable features that belong to no tested feature's family."""
        mask = self._survey.firing_counts[sae] >= self._settings.fires_on
        mask[[latent for feature_sae, latent in tested if feature_sae == sae]] = False
        return mask & ~np.any([self._find_correlated(sae, feature) for feature in tested], axis=0)

    def _shuffle_latents(
        self, mask: Bool[np.ndarray, " latents"], sae: int, excluded: Sequence[FeatureId]
    ) -> list[int]:
        latents = np.setdiff1d(np.flatnonzero(mask), [item.latent for item in excluded if item.sae == sae])
        return self._random.permutation(latents).tolist()
