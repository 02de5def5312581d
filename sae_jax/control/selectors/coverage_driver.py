"""Coverage-Driver (Zhang 2026): add the column that covers the most of each row's remaining gap."""

import numpy as np

from sae_jax.control.sparse.candidates import Fit
from sae_jax.control.sparse.problem import Problem, select_shortlist

TARGET_COVERAGE, MIN_GAIN = 0.95, 1e-4


def select(problem: Problem, random: np.random.Generator) -> Fit:
    constrained, gap_sizes = problem.settings.constrained, np.maximum(np.abs(problem.q), 1e-6)
    fractions = np.sign(problem.q)[:, None] * problem.columns / gap_sizes[:, None]
    fractions = np.stack([fractions, -fractions] if constrained else [fractions]).clip(0, 1)
    weights = np.ones(len(gap_sizes)) if constrained else gap_sizes
    weights, coverage = weights / weights.sum(), np.zeros(len(gap_sizes))
    support: list[int] = []
    while len(support) < problem.budget and weights @ coverage < TARGET_COVERAGE:
        gains = weights @ np.minimum(fractions, 1 - coverage[:, None])
        best_candidate = select_shortlist(gains.max(0), support)[0]
        if gains[:, best_candidate].max() <= MIN_GAIN:
            break
        support.append(best_candidate)
        coverage = np.minimum(coverage + fractions[gains[:, best_candidate].argmax(), :, best_candidate], 1)
    return problem.refit(support)
