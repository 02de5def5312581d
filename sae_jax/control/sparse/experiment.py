"""A task's fitting pairs, held-out pairs and off-target prompts in one model, with their candidates."""

import functools
import itertools
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from sae_jax.config.control import FitConfig
from sae_jax.control.sparse.candidates import (
    Candidates,
    DifferenceDirections,
    Fit,
    FixedDirections,
    SaeFeatures,
)
from sae_jax.control.sparse.evaluator import PatchEvaluator, PatchSite, compute_chunk_shapes
from sae_jax.control.sparse.off_target import OffTarget
from sae_jax.control.sparse.problem import Problem
from sae_jax.control.sparse.trial import Trial
from sae_jax.control.sparse.user_directions import UserDirections
from sae_jax.control.tasks.batch import ALL_POSITIONS, END, PromptBatch, Task, tokenise_task
from sae_jax.errors import UserError
from sae_jax.models.hooks import ALL_INDICES, Component
from sae_jax.models.language_model import LanguageModel
from sae_jax.probing.fit import get_site
from sae_jax.probing.lens import Lens
from sae_jax.sae.sae import Sae

MIN_GAP = 1e-4
"""In logits. A smaller gap is treated as rounding error."""


class Experiment:
    """`candidates` names components: heads, attn_out, mlp_out or resid_post. `saes` adds their features."""

    def __init__(
        self,
        model: LanguageModel,
        task: Task,
        candidates: Sequence[str] = ("heads",),
        saes: Sequence[Sae] = (),
        user_directions: UserDirections | None = None,
    ) -> None:
        if user_directions:
            user_directions.check_model(model)
        self.model, self.task, self._user_directions = model, task, user_directions
        self._prompt_batch: PromptBatch = tokenise_task(
            task, model.source, has_all_positions=bool(user_directions and user_directions.every_token)
        )
        self._components = [Component[kind.upper()] for kind in dict.fromkeys(candidates)]
        self._saes, self._lens = saes, Lens(model, *saes) if saes else None
        self._feature_indices: dict[tuple[int, int], np.ndarray] = {}
        self.fitting = self._build_trial(held_out=False)
        self.means = self.fitting.directions.average_over_prompts()
        self.choice_count = len(self.means.sites) - (len(user_directions.vectors) if user_directions else 0)
        if not self.choice_count:
            raise UserError(
                "there are no candidates: every feature of saes has equal activations on source and target"
            )

    @functools.cached_property
    def held_out(self) -> Trial:
        return self._build_trial(held_out=True)

    @functools.cached_property
    def frozen(self) -> Trial:
        """The held-out pairs, patched along the fitting pairs' mean directions."""
        return self.held_out.replace_directions(self.means)

    @functools.cached_property
    def off_target(self) -> OffTarget:
        return OffTarget(self.model.decoder, self._prompt_batch.off_target, self.means)

    def problem(self, settings: FitConfig | None = None, held_out: bool = False) -> Problem:
        trial = self.held_out if held_out else self.fitting
        parts = (trial.gap.ravel(), trial.dictionary, self.choice_count, settings or FitConfig())
        return Problem(*parts, trial, self.means, self.off_target)

    def get_user_fit(self, held_out: bool = False) -> Fit:
        """Return the user's strengths, or strengths fitted on the nonlinear model.

        The directions' scale is arbitrary, so the ridge penalty is 0.
        """
        assert self._user_directions is not None
        support = list(range(self.choice_count, len(self.means.sites)))
        if self._user_directions.strengths is not None and not held_out:
            return Fit(support, np.array(self._user_directions.strengths, np.float64))
        return self.problem(FitConfig(ridge=0), held_out).refine_gauss_newton(
            Fit(support, np.zeros(len(support)))
        )

    def refit_held_out(self, fit: Fit, settings: FitConfig) -> Fit:
        """Refit the support of `fit` on the held-out pairs, by the method that produced `fit`."""
        if max(fit.support, default=0) >= self.choice_count:
            return self.get_user_fit(held_out=True)
        problem = self.problem(settings, held_out=True)
        return problem.at(fit).refine_gauss_newton(fit) if fit.is_refined else problem.refit(fit.support)

    def find_top_tokens(self, candidate: int, count: int) -> list[str]:
        """Return the fitting prompts' tokens, at a feature candidate's position, that activate it most."""
        feature, slot = self.means.get_feature(candidate), self.means.sites[candidate].slot
        assert feature is not None
        features, index = feature
        codes = np.concatenate(
            [
                _compute_scaled_codes(evaluator, features.sae, slot)[:, index]
                for evaluator in self.fitting.evaluators
            ]
        )
        token_ids = [
            row[position]
            for prompts in self._prompt_batch.fitting
            for row, position in zip(prompts.rows, prompts.slot_positions[:, slot], strict=True)
        ]
        ranked_ids = dict.fromkeys(
            token_ids[row] for row in np.argsort(-codes, kind="stable") if codes[row] > 0
        )
        return [self.model.source.tokenizer.decode([token_id]) for token_id in list(ranked_ids)[:count]]

    def _build_trial(self, held_out: bool) -> Trial:
        batch, decoder = self._prompt_batch, self.model.decoder
        user_components = [self._user_directions.site.component] if self._user_directions else []
        components = tuple(
            sorted({*self._components, *(get_site(sae).component for sae in self._saes), *user_components})
        )
        shapes = compute_chunk_shapes(*batch.fitting, *batch.held_out)
        source, target = (
            PatchEvaluator(decoder, prompts, components, shapes)
            for prompts in (batch.held_out if held_out else batch.fitting)
        )
        trial = Trial(
            source,
            target,
            batch.weights,
            Candidates(self._build_families(source, target), batch.position_names),
        )
        if np.abs(trial.gap).max() < MIN_GAP:
            first = next(pair for pair in self.task.pairs if pair.held_out == held_out)
            raise UserError(
                f"{first.location}: source and target readouts differ by less than {MIN_GAP:g}, "
                f"as in every pair of its split"
            )
        return trial

    def _build_families(
        self, source: PatchEvaluator, target: PatchEvaluator
    ) -> list[DifferenceDirections | FixedDirections]:
        families: list[DifferenceDirections | FixedDirections] = []
        position_names = self._prompt_batch.position_names
        slot_count = len(position_names) - (ALL_POSITIONS in position_names)
        for kind in self._components:
            difference = (target.activations[kind] - source.activations[kind])[:, :, :slot_count]
            head_count = self.model.decoder.architecture.heads if kind is Component.HEADS else 1
            families.append(
                DifferenceDirections(kind, difference.reshape(*difference.shape[:3], head_count, -1))
            )
        for sae_index, slot in itertools.product(range(len(self._saes)), range(slot_count)):
            families.append(self._build_feature_family(source, target, sae_index, slot))
        if user := self._user_directions:
            site = PatchSite(
                *user.site, ALL_INDICES, position_names.index(ALL_POSITIONS if user.every_token else END)
            )
            families.append(
                FixedDirections(site, user.vectors, np.ones((1, len(user.vectors))), user.features)
            )
        return families

    def _build_feature_family(
        self, source: PatchEvaluator, target: PatchEvaluator, sae_index: int, slot: int
    ) -> FixedDirections:
        assert self._lens is not None
        sae = self._saes[sae_index]
        differences = _compute_scaled_codes(target, sae, slot) - _compute_scaled_codes(source, sae, slot)
        # The fitting trial is built first, so its pairs determine the candidate features.
        indices = self._feature_indices.setdefault((sae_index, slot), np.flatnonzero(differences.any(0)))
        return FixedDirections(
            PatchSite(*get_site(sae), ALL_INDICES, slot),
            np.asarray(sae.weights.decoder)[indices],
            differences[:, indices],
            SaeFeatures(sae, indices.tolist(), self._lens.identify_sae(sae_index).get("sae")),
        )


def _compute_scaled_codes(
    evaluator: PatchEvaluator, sae: Sae, slot: int
) -> Float[np.ndarray, "prompts latents"]:
    site = get_site(sae)
    x = evaluator.activations[site.component][site.layer, :, slot]
    return np.asarray(sae.encode(x).dense(sae.latent_count) * sae.compute_scales(x)[:, None])
