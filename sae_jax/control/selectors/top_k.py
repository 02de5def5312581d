"""Select the columns with the largest absolute dot product with the gap, and refit."""

import numpy as np

from sae_jax.control.sparse.candidates import Fit
from sae_jax.control.sparse.problem import Problem


def select(problem: Problem, random: np.random.Generator) -> Fit:
    return problem.refit(
        np.argsort(-np.abs(problem.q @ problem.columns), kind="stable")[: problem.budget].tolist()
    )
