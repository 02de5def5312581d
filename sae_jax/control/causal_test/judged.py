"""Measures the change that each edit makes to a judge's score of the greedy response."""

import functools
import itertools
import operator
from collections.abc import Sequence

import numpy as np
from jaxtyping import Array, Float, Int

from sae_jax.control import decision
from sae_jax.control.causal_test.evaluators import Ablation, Changes, Evaluator, PromptIndices, Steering
from sae_jax.control.judges.verdicts import CachedJudge
from sae_jax.control.plan import Plan
from sae_jax.control.responses import Writer
from sae_jax.probing.edits import FeatureEdit
from sae_jax.probing.lens import FeatureId, Lens


class JudgedEvaluator(Evaluator):
    def __init__(self, lens: Lens, plan: Plan, texts: Sequence[str], judge: CachedJudge) -> None:
        super().__init__(lens, plan, texts)
        self._judge, self._unedited_scores = judge, np.full(len(texts), np.nan)

    @property
    def max_prompt_count(self) -> int:
        return self.plan.settings.steering_prompts or self.plan.settings.firing_prompts

    def select_matched_prompts(self, feature: FeatureId) -> PromptIndices:
        """All features get the same prompts, so that their responses are generated together."""
        return np.arange(len(self.texts))[: self.max_prompt_count]

    def measure_ablations(self, edits: Sequence[Ablation]) -> Changes:
        sums = []
        for (prompts, _), group in itertools.groupby(
            edits, lambda edit: ([*edit.prompts], len(edit.features))
        ):
            features, directions, _ = map(np.array, zip(*group, strict=True))
            sums.append(self._score_changes(prompts, features[..., 0], features[..., 1], directions))
        return Changes(np.concatenate(sums), self._count_prompts(edits))

    def measure_ablation_kl(self, edits: Sequence[Ablation]) -> None:
        return None

    def measure_steering(self, edits: Sequence[Steering]) -> Changes:
        saes, vectors = map(np.array, zip(*edits, strict=True))
        sums = self._score_changes(list(range(len(self.texts))), saes, None, vectors)
        return Changes(sums, np.ones_like(sums))

    def check_changes(self, changes: Changes, sign: int) -> tuple[str | None, str | None]:
        is_scored = changes.counts > 0
        is_missing = np.isnan(changes.sums)
        reasons = decision.check_missing_scores(np.ma.masked_array(is_missing, ~is_scored))
        if any(reasons):
            return reasons
        control_scores = (changes.sums + self._unedited_scores)[:, 1:][is_scored[:, 1:]]
        return None, decision.check_scale_range(np.nanmean(control_scores), sign * self.plan.smallest_effect)

    def _score_changes(
        self,
        prompts: list[int],
        saes: Int[np.ndarray, "edits terms"],
        latents: Int[np.ndarray, "edits terms"] | None,
        directions: Float[np.ndarray, "edits terms width"],
    ) -> Float[np.ndarray, "edits prompts"]:
        lens, plan = self.lens, self.plan
        assert plan.judge is not None
        writer = Writer(
            lens.model, [self.texts[index] for index in prompts], plan.judge["length"], plan.readout.chat
        )

        def make_hook(edit_indices: Int[Array, "batch 1"]) -> FeatureEdit:
            rows = np.asarray(edit_indices)[:, 0]
            parts = (
                FeatureEdit.create_along(
                    lens.saes[sae].device_weights,
                    lens.sites[sae],
                    lens.max_norms[sae],
                    (directions[rows] * (saes[rows] == sae)[..., None]).astype(np.float32),
                    None if latents is None else latents[rows] * (saes[rows] == sae),
                )
                for sae in np.unique(saes).tolist()
            )
            return functools.reduce(operator.add, parts)

        tokens = writer.generate_edited(np.arange(len(saes))[:, None], make_hook)
        (self._unedited_scores[prompts],) = writer.judge_responses(writer.unsteered, self._judge).scores
        sums = np.zeros((len(saes), len(self.texts)))
        sums[:, prompts] = writer.judge_responses(tokens, self._judge).scores - self._unedited_scores[prompts]
        return sums
