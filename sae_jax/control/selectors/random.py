"""Baseline: select columns uniformly at random, and refit."""

import numpy as np

from sae_jax.control.sparse.candidates import Fit
from sae_jax.control.sparse.problem import Problem


def select(problem: Problem, random: np.random.Generator) -> Fit:
    return problem.sample_random_fit(problem.budget, random)
