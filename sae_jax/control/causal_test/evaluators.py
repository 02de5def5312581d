"""Measures the change that each edit makes to a plan's readout, on the test prompts of one language."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from sae_jax.control.additions import Additions, Term, TermBuilder
from sae_jax.control.plan import Plan
from sae_jax.control.predictions import Effects
from sae_jax.control.sweep import Sweep
from sae_jax.probing.lens import FeatureId, Lens

type PromptIndices = Int[np.ndarray, " prompts"]


class Ablation(NamedTuple):
    """Subtracts the activations of `features` along `directions`, which need not be their own rows."""

    features: list[FeatureId]
    directions: Float[np.ndarray, "features width"]
    prompts: PromptIndices


class Steering(NamedTuple):
    """Adds each of `vectors` at the site of the corresponding one of `saes`."""

    saes: list[int]
    vectors: Float[np.ndarray, "features width"]


class Changes(NamedTuple):
    """The mean change is the ratio of the sums of both. A judge's missing score is NaN in `sums`."""

    sums: Float[np.ndarray, "*edits prompts"]
    counts: Float[np.ndarray, "*edits prompts"]


class Evaluator:
    """For readouts of log-probabilities."""

    def __init__(self, lens: Lens, plan: Plan, texts: Sequence[str]) -> None:
        self.lens, self.plan, self.texts = lens, plan, texts
        self.sweep = Sweep(lens, plan.readout.tokenise(lens, texts))
        self._terms = TermBuilder(self.sweep)
        self._ablate_jointly = functools.cache(self._terms.ablate_jointly)

    @property
    def max_prompt_count(self) -> int:
        return self.plan.settings.firing_prompts

    def select_prompts(self, features: list[FeatureId]) -> PromptIndices:
        """Return the first prompts on which any of `features` fires."""
        tokens = np.concatenate([term.tokens for term in self._ablate_jointly(tuple(features))])
        tokens = tokens[self.sweep.table.reaches_readout[tokens]]
        return np.unique(self.sweep.encoded.text_indices[tokens])[: self.max_prompt_count]

    def select_matched_prompts(self, feature: FeatureId) -> PromptIndices:
        return self.select_prompts([feature])

    def measure_ablations(self, edits: Sequence[Ablation]) -> Changes:
        if self.plan.readout.kind == "firing_tokens":
            effects = self.sweep.compare_predictions(self._build_ablations(edits))
            return Changes(effects.log_probability, effects.token_counts)
        return Changes(self.sweep.measure_readouts(self._build_ablations(edits)), self._count_prompts(edits))

    def measure_ablation_kl(self, edits: Sequence[Ablation]) -> float | None:
        """Return the mean over `edits` of the KL per edited token."""
        effects = self.sweep.compare_predictions(self._build_ablations(edits))
        return float(effects.compute_means(effects.kl).mean())

    def measure_steering(self, edits: Sequence[Steering]) -> Changes:
        sums = self.sweep.measure_readouts(self._build_steering(edits))
        return Changes(sums, np.ones_like(sums))

    def compare_steered_predictions(
        self, edits: Sequence[Steering], marks: Int[np.ndarray, "edits sets size"] | None = None
    ) -> Effects:
        return self.sweep.compare_predictions(self._build_steering(edits), marks)

    def check_changes(self, changes: Changes, sign: int) -> tuple[str | None, str | None]:
        """Return `invalid_reason` and `no_null_reason` for changes of shape [features, variants, prompts]."""
        return None, None

    def _count_prompts(self, edits: Sequence[Ablation]) -> Float[np.ndarray, "edits prompts"]:
        return np.array([np.bincount(edit.prompts, minlength=len(self.texts)) for edit in edits], float)

    def _build_ablations(self, edits: Sequence[Ablation]) -> Additions:
        def build_terms(edit: Ablation) -> list[Term]:
            terms = [
                term._replace(direction=direction)
                for term, direction in zip(
                    self._ablate_jointly(tuple(edit.features)), edit.directions, strict=True
                )
            ]
            if self.plan.settings.reconstruct:
                terms += [self._terms.add_everywhere(sae, None, -1) for sae in {term.sae for term in terms}]
            is_selected = np.isin(self.sweep.encoded.text_indices, edit.prompts)
            return [term.select_tokens(is_selected[term.tokens]) for term in terms]

        return Additions(self.sweep, [*map(build_terms, edits)])

    def _build_steering(self, edits: Sequence[Steering]) -> Additions:
        terms = [
            [self._terms.add_everywhere(sae, vector, 1) for sae, vector in zip(*edit, strict=True)]
            for edit in edits
        ]
        return Additions(self.sweep, terms)
