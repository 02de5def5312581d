"""A Python callable as a judge, such as a classifier."""

import dataclasses
import pkgutil
import runpy
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from sae_jax.config.judge import JudgeConfig
from sae_jax.control.judges.verdicts import MAX_SCORE, MIN_SCORE, Exchange, ScoreCallback
from sae_jax.errors import UserError, get_first_line

type JudgeFunction = Callable[[list[str], list[str]], Iterable[Any]]
"""Maps prompts and responses to one score per response: 1 to 5, or None."""


@dataclasses.dataclass(frozen=True)
class FunctionJudge:
    function: JudgeFunction
    identity = "function"

    def score_exchanges(self, exchanges: Sequence[Exchange], store_scores: ScoreCallback) -> None:
        prompts, responses = map(list, zip(*exchanges, strict=True))
        scores = np.array(
            [np.nan if score is None else float(score) for score in self.function(prompts, responses)]
        )
        if len(scores) != len(exchanges) or np.any((scores < MIN_SCORE) | (scores > MAX_SCORE)):
            raise UserError("the judge's function must give each response a score from 1 to 5, or None")
        store_scores(range(len(scores)), [None if np.isnan(score) else score for score in scores.tolist()])


def resolve_function(config: JudgeConfig, function: JudgeFunction | None) -> JudgeFunction | None:
    """Return `function`, or else the one that `config.function` names, if any."""
    return function or (import_function(config.function) if config.function else None)


def import_function(name: str) -> JudgeFunction:
    path, _, function_name = name.rpartition(":")
    try:
        return runpy.run_path(path)[function_name] if path.endswith(".py") else pkgutil.resolve_name(name)
    except (ImportError, KeyError, AttributeError, ValueError, SyntaxError) as error:
        raise UserError(
            f"judge.function must be FILE.py:NAME or MODULE:NAME ({get_first_line(error)})"
        ) from error
