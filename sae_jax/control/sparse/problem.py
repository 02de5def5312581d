"""A selector's input: the readout gap q, the dictionary G, and the least-squares fit on a support."""

import dataclasses
from collections.abc import Sequence
from typing import Self

import numpy as np
import scipy.optimize
from jaxtyping import Float

from sae_jax.config.control import FitConfig
from sae_jax.control.sparse.candidates import Candidates, Fit
from sae_jax.control.sparse.off_target import OffTarget
from sae_jax.control.sparse.trial import Trial

type SiteMatrix = Float[np.ndarray, "sites sites"]
SHORTLIST_SIZE = 16
"""The number of candidates whose off-target effect is computed at each selection step."""
MAX_NEWTON_STEPS, MIN_NEWTON_GAIN = 6, 0.01


@dataclasses.dataclass(frozen=True)
class Problem:
    """The objective is |q - Gβ|² + βᵀ · penalty · β, which is the paper's times the number of pairs."""

    q: Float[np.ndarray, " rows"]
    dictionary: Float[np.ndarray, "rows candidates"]
    choice_count: int
    """The number of leading columns that a selector can choose. The rest are user directions."""
    settings: FitConfig
    trial: Trial
    means: Candidates
    off_target: OffTarget

    @property
    def columns(self) -> Float[np.ndarray, "rows choices"]:
        return self.dictionary[:, : self.choice_count]

    @property
    def budget(self) -> int:
        return min(self.settings.budget, self.choice_count)

    @property
    def off_target_weight(self) -> float:
        weight = self.settings.off_target_weight
        return float(self.settings.constrained) if weight is None else weight

    def compute_energy_matrix(self, support: Sequence[int]) -> SiteMatrix:
        """Return the energy matrix W, averaged over the pairs and the off-target prompts."""
        off_target_overlaps = self.means.compute_overlaps(support) * self.off_target.is_patched[list(support)]
        return self._compute_pooled_mean(self.trial.directions.compute_overlaps(support), off_target_overlaps)

    def compute_energy(self, fit: Fit) -> float:
        return float(fit.beta @ self.compute_energy_matrix(fit.support) @ fit.beta)

    def get_ridge_penalties(self) -> Float[np.ndarray, " choices"]:
        """Return the penalty matrix's diagonal for every candidate, without the off-target term."""
        if not self.settings.constrained:
            return np.full(self.choice_count, self.settings.ridge)
        squared_norms = self._compute_pooled_mean(
            self.trial.directions.compute_squared_norms(),
            self.means.compute_squared_norms() * self.off_target.is_patched,
        )
        return self._pair_count * self.settings.ridge * squared_norms[: self.choice_count]

    def compute_off_target_term(self, support: Sequence[int]) -> SiteMatrix:
        if not self.off_target_weight:
            return np.zeros((len(support),) * 2)
        return self._pair_count * self.off_target_weight * self.off_target.compute_curvature(support)

    def compute_penalty_matrix(self, support: Sequence[int]) -> SiteMatrix:
        ridge_matrix = (
            self._pair_count * self.compute_energy_matrix(support)
            if self.settings.constrained
            else np.eye(len(support))
        )
        return self.settings.ridge * ridge_matrix + self.compute_off_target_term(support)

    def refit(self, support: Sequence[int]) -> Fit:
        support, columns = list(support), self.dictionary[:, list(support)]
        normal_matrix, right_hand_side = (
            columns.T @ columns + self.compute_penalty_matrix(support),
            columns.T @ self.q,
        )
        if not self.settings.constrained:
            return Fit(support, np.linalg.lstsq(normal_matrix, right_hand_side)[0])
        energies = self.compute_energy_matrix(support)

        def solve_beta(multiplier: float) -> Float[np.ndarray, " sites"]:
            return np.linalg.lstsq(normal_matrix + multiplier * self._pair_count * energies, right_hand_side)[
                0
            ]

        def compute_excess_energy(multiplier: float) -> float:
            # Target 1e-6 below the bound, so that rounding error cannot fail the certificate.
            return (
                solve_beta(multiplier) @ energies @ solve_beta(multiplier) - (1 - 1e-6) * self.settings.energy
            )

        # The energy is at most |q|² / (pairs · multiplier), or the fit would be worse than no patch.
        max_multiplier = 2 * self.q @ self.q / (self._pair_count * self.settings.energy)
        return Fit(
            support,
            solve_beta(
                scipy.optimize.brentq(compute_excess_energy, 0, max_multiplier)
                if compute_excess_energy(0) > 0
                else 0
            ),
        )

    def sample_random_fit(self, support_size: int, random: np.random.Generator) -> Fit:
        return self.refit(
            random.choice(self.choice_count, min(support_size, self.choice_count), replace=False).tolist()
        )

    def compute_residual(self, fit: Fit) -> Float[np.ndarray, " rows"]:
        return self.q - self.dictionary[:, fit.support] @ fit.beta

    def compute_objective(self, fit: Fit, residual: Float[np.ndarray, " rows"] | None = None) -> float:
        residual = self.compute_residual(fit) if residual is None else residual
        return float(residual @ residual + fit.beta @ self.compute_penalty_matrix(fit.support) @ fit.beta)

    def at(self, fit: Fit) -> Self:
        """Return the problem linearised at `fit`, where its objective equals the nonlinear model's."""
        readout_change, dictionary = self.trial.linearise_at(fit)
        q = (self.trial.gap - readout_change).ravel() + dictionary[:, fit.support] @ fit.beta
        return dataclasses.replace(self, q=q, dictionary=dictionary)

    def refine_gauss_newton(self, fit: Fit) -> Fit:
        """Run damped Gauss-Newton steps on the nonlinear model. `self` must be linearised at `fit`."""
        problem, objective = self, self.compute_objective(fit)
        for step in range(MAX_NEWTON_STEPS):
            problem = problem.at(fit) if step else problem
            full_step, previous_objective = problem.refit(fit.support).beta - fit.beta, objective
            for step_size in (1, 1 / 2, 1 / 4, 1 / 16):
                trial_fit = Fit(fit.support, fit.beta + step_size * full_step)
                if (
                    trial_objective := self.compute_objective(
                        trial_fit,
                        (self.trial.gap - self.trial.compute_readout_changes([trial_fit])[0]).ravel(),
                    )
                ) < objective:
                    fit, objective = trial_fit, trial_objective
                    break
            if objective >= (1 - MIN_NEWTON_GAIN) * previous_objective:
                break
        return fit._replace(is_refined=True)

    @property
    def _pair_count(self) -> int:
        return len(self.trial.gap)

    def _compute_pooled_mean(self, pair_values: np.ndarray, off_target_values: np.ndarray) -> np.ndarray:
        return np.average(
            [pair_values, off_target_values], axis=0, weights=[self._pair_count, self.off_target.prompt_count]
        )


def select_shortlist(scores: Float[np.ndarray, " choices"], support: Sequence[int]) -> list[int]:
    """Return the `SHORTLIST_SIZE` highest-scoring candidates that are not in `support`."""
    order = np.argsort(-scores, kind="stable")
    return order[~np.isin(order, support)][:SHORTLIST_SIZE].tolist()
