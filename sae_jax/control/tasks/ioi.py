"""Indirect object identification (Wang et al. 2022). The source has the two names swapped throughout."""

import itertools
from collections.abc import Iterator

import numpy as np

from sae_jax.config.control import TaskConfig
from sae_jax.config.schema import DataConfig
from sae_jax.control.tasks.batch import Pair
from sae_jax.errors import UserError
from sae_jax.models.source import ModelSource

NAMES = (
    *("Alice", "Anna", "Ben", "Carl", "Clara", "Dan", "David", "Emma", "Eric", "Frank", "George", "Grace"),
    *("Henry", "Jack", "James", "Jane", "Kate", "Laura", "Lucy", "Mark", "Mary", "Max", "Paul", "Peter"),
)
LOCATIONS = ["park", "market", "school", "station", "office", "beach"]
ITEMS = ["book", "key", "drink", "ring", "ball", "ticket"]
TEMPLATES = (
    ("When", " and", " went to the {location},", " gave a {item} to"),
    ("After", " and", " arrived at the {location},", " handed a {item} to"),
    ("Yesterday", " and", " met at the {location}, and", " offered a {item} to"),
    ("As", " and", " were leaving the {location},", " threw a {item} to"),
)
"""A name follows each of the first three parts."""


def iterate_pairs(
    config: TaskConfig, data: DataConfig, model: ModelSource, random: np.random.Generator
) -> Iterator[Pair]:
    prefix_ids, *rows = model.tokenise(["and", *(f"and {name}" for name in NAMES)])
    names = [name for name, row in zip(NAMES, rows, strict=True) if len(row) == len(prefix_ids) + 1]
    if len(names) < 4 or config.chat:
        raise UserError(
            "task.name=ioi needs task.chat=false and 4 single-token names: set task.pairs instead"
        )
    combinations = list(itertools.product(itertools.permutations(names, 2), TEMPLATES, LOCATIONS, ITEMS))
    for index in random.permutation(len(combinations)):
        (subject, receiver), template, location, item = combinations[index]
        order = ("S1", "IO", "S2") if config.subject_first or random.random() < 0.5 else ("IO", "S1", "S2")
        parts = [part.format(location=location, item=item) for part in template]
        source, target = (
            [
                *itertools.accumulate(
                    f"{part} {receiver_name if role == 'IO' else subject_name}"
                    for part, role in zip(parts, order, strict=False)
                )
            ]
            for subject_name, receiver_name in ((receiver, subject), (subject, receiver))
        )
        positions = {role: len(row) - 1 for role, row in zip(order, model.tokenise(target), strict=True)}
        yield Pair(
            source[-1] + parts[3],
            target[-1] + parts[3],
            [[receiver], [subject]],
            positions=dict(sorted(positions.items())),
        )
