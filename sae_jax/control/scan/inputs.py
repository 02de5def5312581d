"""A scan's input tables, split so that the concept texts exclude the prompts and the judge's rows."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from sae_jax.config.scan import LayerScanConfig
from sae_jax.control.scan.defence import MAX_NEUTRAL_TEXT_COUNT
from sae_jax.control.tasks.task_files import load_neutral_prompts
from sae_jax.data.hashes import DataHashes
from sae_jax.data.prompts import LabelledTable, read_labelled, sample_prompts
from sae_jax.data.reservoir import sample_items
from sae_jax.errors import UserError
from sae_jax.features.search import MIN_COUNT_PER_LABEL
from sae_jax.runtime import files


class ScanInputs(NamedTuple):
    concept: LabelledTable
    calibration_rows: LabelledTable
    prompts: list[str]
    neutral_texts: list[str]
    vectors: np.ndarray | None
    """The content of `groups.vectors`."""


def load_scan_inputs(config: LayerScanConfig, planned_prompts: list[str] | None = None) -> ScanInputs:
    """`planned_prompts`, from a stored plan, replace the sampled prompts."""
    tables = _split_rows(config, planned_prompts)
    neutral_texts = sample_items(
        load_neutral_prompts(config.scan.neutral, config.data), MAX_NEUTRAL_TEXT_COUNT, str
    )
    vectors = files.read_array(config.groups.vectors) if config.groups.vectors else None
    return ScanInputs(*tables, neutral_texts, vectors)


def _split_rows(
    config: LayerScanConfig, planned_prompts: list[str] | None
) -> tuple[LabelledTable, LabelledTable, list[str]]:
    """Return the concept texts, the judge's calibration rows, and the prompts."""
    concept = read_labelled(config.concept, config.data, config.positive)
    keys = concept.groups
    unique_keys = list(dict.fromkeys(keys))
    rank = dict(
        zip(
            unique_keys,
            np.random.default_rng(config.seed).permutation(len(unique_keys)).tolist(),
            strict=True,
        )
    )
    order = sorted(range(len(keys)), key=lambda row: rank[keys[row]])
    held_out = concept.select_rows([row for row in order if rank[keys[row]] % 2])
    candidate_prompts: Iterable[str]
    if planned_prompts:
        candidate_prompts = planned_prompts
    elif config.prompts:
        candidate_prompts = sample_prompts(config.prompts, config.data, config.scan.prompts)
    else:
        candidate_prompts = (
            prompt
            for (prompt, _), label in zip(held_out.exchanges, held_out.labels, strict=True)
            if prompt and label
        )
    prompts = list(dict.fromkeys(candidate_prompts))[: config.scan.prompts]
    if len(prompts) < 2:
        raise UserError("set --config.prompts to a file with at least 2 distinct prompts")
    labelled = (
        read_labelled(config.judge.labelled, config.data, config.positive)
        if config.judge.labelled
        else held_out
    )
    is_used = DataHashes.from_texts(prompts).find_copies(keys, config.data.drop_near_copies)
    is_used |= DataHashes.from_texts(labelled.groups).find_copies(keys, near_copies=False)
    concept = concept.select_rows([row for row in order if not is_used[row]][: config.groups.texts])
    if min(sum(concept.labels), len(concept.labels) - sum(concept.labels)) < MIN_COUNT_PER_LABEL:
        raise UserError(
            f"{config.concept} needs {MIN_COUNT_PER_LABEL} texts of each label besides the prompts and the "
            "judge's rows"
        )
    return concept, labelled, prompts
