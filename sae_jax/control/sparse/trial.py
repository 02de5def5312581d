"""Evaluates prompt pairs on the nonlinear model: their readout gap, and its change under a patch."""

import functools
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from sae_jax.control.sparse.candidates import EMPTY_FIT, Candidates, Fit
from sae_jax.control.sparse.evaluator import PatchEvaluator

type Readouts = Float[np.ndarray, "*fits pairs readouts"]


class Trial:
    def __init__(
        self,
        source: PatchEvaluator,
        target: PatchEvaluator,
        weights: Float[np.ndarray, "readouts options"],
        directions: Candidates,
    ) -> None:
        self.evaluators, self._weights, self.directions = (source, target), weights, directions
        scores = [evaluator.unpatched_scores for evaluator in self.evaluators]
        self.source, self.target = (option_scores @ weights.T for option_scores in scores)
        self.gap: Readouts = self.target - self.source
        self.is_correct = {"source": scores[0].argmax(1) == 1, "target": scores[1].argmax(1) == 0}
        """Whether the unpatched model prefers each prompt's own answer among the options."""
        self._cached_changes: dict[tuple[bytes, ...], Readouts] = {}

    def replace_directions(self, directions: Candidates) -> Trial:
        return Trial(*self.evaluators, self._weights, directions)

    def compute_readout_changes(self, fits: Sequence[Fit]) -> Readouts:
        """Return F, the patched source readout minus the unpatched one. Results are cached by fit."""
        keys = [(np.array(fit.support).tobytes(), fit.beta.tobytes()) for fit in fits]
        if uncached := {
            key: fit for key, fit in zip(keys, fits, strict=True) if key not in self._cached_changes
        }:
            self._cached_changes.update(
                zip(
                    uncached,
                    self._compute_readouts(self.evaluators[0], list(uncached.values())) - self.source,
                    strict=True,
                )
            )
        return np.array([self._cached_changes[key] for key in keys])

    def compute_reversed_readouts(self, fits: Sequence[Fit]) -> Readouts:
        """Return the target prompts' readouts under -β."""
        return self._compute_readouts(self.evaluators[1], [fit.scale_strengths(-1) for fit in fits])

    def linearise_at(self, fit: Fit) -> tuple[Readouts, Float[np.ndarray, "rows candidates"]]:
        """Return the readout change F and the dictionary G at `fit`."""
        scores, gradients = self.evaluators[0].compute_gradients(
            self.directions.build_edit(fit), self._weights
        )
        return scores @ self._weights.T - self.source, self.directions.compute_columns(gradients)

    @functools.cached_property
    def dictionary(self) -> Float[np.ndarray, "rows candidates"]:
        return self.linearise_at(EMPTY_FIT)[1]

    def _compute_readouts(self, evaluator: PatchEvaluator, fits: Sequence[Fit]) -> Readouts:
        return evaluator.compute_scores([self.directions.build_edit(fit) for fit in fits]) @ self._weights.T
