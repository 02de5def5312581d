"""Negative source and positive target reviews. The readout is on the paper's two word sets."""

from collections.abc import Iterator

import numpy as np

from sae_jax.config.control import TaskConfig
from sae_jax.config.schema import DataConfig
from sae_jax.control.tasks.batch import Pair
from sae_jax.control.tasks.task_files import iterate_contrasts
from sae_jax.models.source import ModelSource

POSITIVE_WORDS = ["good", "great", "wonderful", "amazing", "happy", "excellent", "fantastic", "lovely"]
NEGATIVE_WORDS = [
    "bad",
    "terrible",
    "awful",
    "horrible",
    "miserable",
    "disappointing",
    "boring",
    "depressing",
]
PROMPT_SUFFIX = " All in all, it was"


def iterate_pairs(
    config: TaskConfig, data: DataConfig, model: ModelSource, random: np.random.Generator
) -> Iterator[Pair]:
    for source, target in iterate_contrasts(config, data, "reviews.tsv", random):
        yield Pair(source + PROMPT_SUFFIX, target + PROMPT_SUFFIX, [POSITIVE_WORDS, NEGATIVE_WORDS])
