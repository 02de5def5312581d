"""The tasks of sparse control, with built-in prompts or a user-supplied file."""

import dataclasses
import importlib
import itertools

import numpy as np

from sae_jax.config.control import TaskConfig
from sae_jax.config.schema import DataConfig
from sae_jax.control.tasks.batch import Task
from sae_jax.control.tasks.task_files import load_neutral_prompts, read_task_pairs
from sae_jax.errors import UserError
from sae_jax.models.source import ModelSource

DEFAULT_PAIR_COUNTS = {"ioi": 64, "multiple_choice": 12, "sentiment": 8, "refusal": 10}
IOI_FEEDBACK = {"gain": 0.15, "tolerance": 0.3, "targets": (-3.0, -1.0, 0.0, 1.0, 2.0, 3.0, 4.0, 5.0)}


def load_task(config: TaskConfig, model: ModelSource, seed: int = 0, data: DataConfig | None = None) -> Task:
    """Load `config.pairs`, or sample distinct pairs from `iterate_pairs` of module `config.name`."""
    random, dropped_count, data = np.random.default_rng(seed), 0, data or DataConfig()
    if config.pairs:
        pairs, dropped_count = read_task_pairs(config.pairs, data.encoding, random)
    else:
        pair_count = config.count or DEFAULT_PAIR_COUNTS[config.name]
        pair_iterator = importlib.import_module(f"{__name__}.{config.name}").iterate_pairs(
            config, data, model, random
        )
        pairs = [
            dataclasses.replace(pair, held_out=index >= pair_count)
            for index, pair in enumerate(itertools.islice(pair_iterator, 2 * pair_count))
        ]
        if len(pairs) < 2 * pair_count:
            raise UserError(
                f"{config.data or config.name} has {len(pairs)} pairs, and task.count needs {2 * pair_count}"
            )
    off_target = load_neutral_prompts(config.off_target, data)
    chat = config.name == "refusal" if config.chat is None else config.chat
    return Task(
        pairs,
        off_target,
        chat,
        config.all_options,
        IOI_FEEDBACK if config.name == "ioi" else {},
        dropped_count,
    )
