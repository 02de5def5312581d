"""Reads the files of a task: its pairs, contrasts and neutral prompts."""

import dataclasses
from collections.abc import Iterator
from importlib import resources
from typing import Any

import numpy as np
import pydantic

from sae_jax.config.control import TaskConfig
from sae_jax.config.schema import DataConfig
from sae_jax.control.tasks.batch import Pair
from sae_jax.data.prompts import read_labelled, read_prompts
from sae_jax.data.tables import convert_to_text, read_records
from sae_jax.errors import UserError

PAIR_COLUMNS = ("source", "target", "answer", "foil")
IS_HELD_OUT_BY_SPLIT = {"fit": False, "train": False, "test": True, "held_out": True}
_POSITIONS_ADAPTER = pydantic.TypeAdapter(dict[str, int] | pydantic.Json[dict[str, int]])


def get_packaged_path(name: str) -> str:
    return str(resources.files(__package__) / name)


def load_neutral_prompts(name: str | None, data: DataConfig) -> list[str]:
    """Load prompts from the file `name`, or the packaged off-target prompts if it is None."""
    prompts = list(
        read_prompts(name, data) if name else read_prompts(get_packaged_path("off_target.txt"), DataConfig())
    )
    if not prompts:
        raise UserError(f"{name} has no prompts")
    return prompts


def iterate_contrasts(
    config: TaskConfig, data: DataConfig, packaged_file_name: str, random: np.random.Generator
) -> Iterator[tuple[str, str]]:
    """Iterate over (negative, positive) texts: packaged pairs, or random pairs from `config.data`."""
    if not config.data:
        rows = [
            (row["source"], row["target"])
            for _, row in read_records(get_packaged_path(packaged_file_name), "utf-8", PAIR_COLUMNS[:2])
        ]
        return (rows[index] for index in random.permutation(len(rows)))
    labelled = read_labelled(config.data, data, None)
    order = random.permutation(len(labelled.texts))
    sources, targets = (
        [labelled.texts[index] for index in order if labelled.labels[index] == label]
        for label in (False, True)
    )
    return zip(sources, targets, strict=False)


def read_task_pairs(path: str, encoding: str, random: np.random.Generator) -> tuple[list[Pair], int]:
    """Return the pairs, and the count of held-out pairs dropped as duplicates of fitting pairs."""
    records = list(read_records(path, encoding, PAIR_COLUMNS))
    pairs = [_parse_pair(location, record) for location, record in records]
    if any(record.get("split") for _, record in records):
        splits = [str(record.get("split") or "").lower() for _, record in records]
        for pair, split in zip(pairs, splits, strict=True):
            if split not in IS_HELD_OUT_BY_SPLIT:
                raise UserError(f"{pair.location}: split is {split!r}, and must be fit or test")
        held_out = [IS_HELD_OUT_BY_SPLIT[split] for split in splits]
    else:
        held_out = (random.permutation(len(pairs)) % 2 == 1).tolist()
    pairs = [
        dataclasses.replace(pair, held_out=is_held_out)
        for pair, is_held_out in zip(pairs, held_out, strict=True)
    ]
    fitting_texts = {(pair.source, pair.target) for pair in pairs if not pair.held_out}
    retained_pairs = [
        pair for pair in pairs if not (pair.held_out and (pair.source, pair.target) in fitting_texts)
    ]
    return retained_pairs, len(pairs) - len(retained_pairs)


def _parse_pair(location: str, record: dict[str, Any]) -> Pair:
    # Strip trailing spaces, which the tokenizer attaches to the answer's token.
    texts = [convert_to_text(record.get(key), location).rstrip(" ") for key in PAIR_COLUMNS]
    if not all(texts):
        raise UserError(f"{location} has no {PAIR_COLUMNS[texts.index('')]}")
    try:
        positions = _POSITIONS_ADAPTER.validate_python(record.get("positions") or {})
    except pydantic.ValidationError as error:
        raise UserError(f'{location}: positions must be like {{"S1": 4}}') from error
    positions = {name.upper(): position for name, position in positions.items()}
    return Pair(texts[0], texts[1], [[texts[2]], [texts[3]]], positions=positions, location=location)
