"""Greedy selection on the full objective, relinearising the model after every support change."""

import numpy as np

from sae_jax.control.sparse.candidates import EMPTY_FIT, Fit
from sae_jax.control.sparse.problem import Problem, select_shortlist

MAX_EXCHANGE_ROUNDS = 4
"""In each round, every selected candidate may be replaced by another."""


def select(problem: Problem, random: np.random.Generator) -> Fit:
    fit = EMPTY_FIT
    for _ in range(problem.budget):
        fit = _add_best_candidate(problem, fit.support)
        problem = problem.at(fit)
    best = (problem, fit)
    for _ in range(MAX_EXCHANGE_ROUNDS):
        previous_fit, fit = fit, _exchange_candidates(problem, fit.support)
        if set(fit.support) == set(previous_fit.support):
            break
        problem = problem.at(fit)
        best = min(best, (problem, fit), key=lambda state: state[0].compute_objective(state[1]))
    return best[0].refine_gauss_newton(best[1])


def _add_best_candidate(problem: Problem, support: list[int]) -> Fit:
    """Shortlist candidates by their decrease in the ridge objective, then select by the full objective."""
    columns, ridge_penalties = problem.columns, problem.get_ridge_penalties()
    gram = columns[:, support].T @ columns
    coefficients = np.linalg.lstsq(gram[:, support] + np.diag(ridge_penalties[support]), gram)[0]
    correlations = problem.q @ columns
    residual_squared_norms = np.square(columns).sum(0) + ridge_penalties - (gram * coefficients).sum(0)
    shortlist = select_shortlist(
        (correlations - correlations[support] @ coefficients) ** 2
        / np.maximum(residual_squared_norms, 1e-12),
        support,
    )
    # Fill the off-target cache for the whole shortlist in one batched pass.
    problem.compute_off_target_term(shortlist)
    return min(
        (problem.refit([*support, candidate]) for candidate in shortlist), key=problem.compute_objective
    )


def _exchange_candidates(problem: Problem, support: list[int]) -> Fit:
    """Replace each member of `support` in turn with the best candidate, which may be itself."""
    fit = problem.refit(support)
    for removed in support:
        fit = min(
            fit,
            _add_best_candidate(problem, [candidate for candidate in fit.support if candidate != removed]),
            key=problem.compute_objective,
        )
    return fit
