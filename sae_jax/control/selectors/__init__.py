"""Candidate selection algorithms. Each module defines `select(problem, random) -> Fit`."""

import importlib

import numpy as np

from sae_jax.control.sparse.candidates import Fit
from sae_jax.control.sparse.problem import Problem


def select(name: str, problem: Problem, seed: int = 0) -> Fit:
    """Run the selector `name`. Its module is imported lazily, so selectors are independent."""
    return importlib.import_module(f"{__name__}.{name}").select(problem, np.random.default_rng(seed))
