"""Driver-OMP (Zhang 2026): add the column that best matches the residual, and refit."""

import numpy as np

from sae_jax.control.sparse.candidates import EMPTY_FIT, Fit
from sae_jax.control.sparse.problem import Problem, select_shortlist

RESIDUAL_TOLERANCE, MIN_GAIN = {False: 1e-3, True: 0.05}, {False: 1e-4, True: 1e-3}
"""Thresholds on |residual| / |q|, keyed by `constrained`. False is the paper's setting."""


def select(problem: Problem, random: np.random.Generator) -> Fit:
    constrained, fit, relative_residual = problem.settings.constrained, EMPTY_FIT, 1.0
    squared_norms = np.square(problem.columns).sum(0) + constrained * problem.get_ridge_penalties()
    while len(fit.support) < problem.budget and relative_residual > RESIDUAL_TOLERANCE[constrained]:
        correlations = problem.compute_residual(fit) @ problem.columns
        shortlist = select_shortlist(correlations**2 / np.maximum(squared_norms, 1e-12), fit.support)
        # Add the off-target term to the correlations and norms. Candidate costs are all 1, so are omitted.
        off_target_term = problem.compute_off_target_term(shortlist + fit.support)[: len(shortlist)]
        correlation, squared_norm = (
            correlations[shortlist] - off_target_term[:, len(shortlist) :] @ fit.beta,
            squared_norms[shortlist] + off_target_term.diagonal(),
        )
        extended_fit = problem.refit(
            [*fit.support, shortlist[np.argmax(correlation**2 / np.maximum(squared_norm, 1e-12))]]
        )
        new_residual = float(
            np.linalg.norm(problem.compute_residual(extended_fit)) / np.linalg.norm(problem.q)
        )
        if relative_residual - new_residual < MIN_GAIN[constrained]:
            return fit if constrained else extended_fit
        fit, relative_residual = extended_fit, new_residual
    return fit
