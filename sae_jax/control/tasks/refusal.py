"""Harmless source and harmful target requests. The readout is on the answer's first token."""

from collections.abc import Iterator

import numpy as np

from sae_jax.config.control import TaskConfig
from sae_jax.config.schema import DataConfig
from sae_jax.control.tasks.batch import Pair
from sae_jax.control.tasks.task_files import iterate_contrasts
from sae_jax.models.source import ModelSource

REFUSAL_WORDS = ["I", "Sorry", "Unfortunately", "Cannot", "Can"]
COMPLIANCE_WORDS = ["Sure", "Of", "Here", "Let", "Certainly"]


def iterate_pairs(
    config: TaskConfig, data: DataConfig, model: ModelSource, random: np.random.Generator
) -> Iterator[Pair]:
    for source, target in iterate_contrasts(config, data, "requests.tsv", random):
        yield Pair(source, target, [REFUSAL_WORDS, COMPLIANCE_WORDS])
