"""`sae-jax find`: rank all features for a text, or for a concept beside a difference-of-means probe."""

from typing import Any

import numpy as np
from etils import epath

from sae_jax.commands.study import RANKED_TEXTS_DIRECTORY, Study
from sae_jax.config.studies import FindConfig
from sae_jax.control.tasks.task_files import load_neutral_prompts
from sae_jax.data.hashes import DataHashes
from sae_jax.data.prompts import read_labelled
from sae_jax.features.labelled_split import split_by_label
from sae_jax.features.search import rank_for_concept, rank_for_text
from sae_jax.features.specificity import compute_all_baselines
from sae_jax.report.page import render_page


def run(config: FindConfig, out: epath.PathLike) -> dict[str, Any]:
    concept = read_labelled(config.concept, config.data, config.positive) if config.concept else None
    study = Study(config)
    with study.open_run("find", out, {"concept": config.concept}) as current_run:
        results: dict[str, Any]
        if concept is None:
            ranking_texts = [str(config.text)]
            baselines = compute_all_baselines(study.lens, load_neutral_prompts(None, config.data))
            features = rank_for_text(study.lens, ranking_texts[0], config.top, baselines)
            results = {"text": config.text, "features": features}
        else:
            held_out = split_by_label(concept, config.seed, config.data.drop_near_copies)
            ranking_texts = concept.select_rows(np.flatnonzero(~held_out).tolist()).list_parts()
            features, probes = rank_for_concept(
                study.lens, concept.texts, concept.labels, held_out, config.top, concept.groups
            )
            results = {
                "concept": epath.Path(str(config.concept)).name,
                "positive": config.positive or ("unsafe" if concept.is_harm else None),
                "features": features,
                "probes": probes,
                "ranked_on": int((~held_out).sum()),
                "held_out": int(held_out.sum()),
                "dropped_rows": concept.dropped_count,
            }
        results["saes"] = study.sae_paths
        current_run.start()
        DataHashes.from_texts(ranking_texts).save(current_run.output_directory / RANKED_TEXTS_DIRECTORY)
        current_run.finish(results, render_page("find", study.config, results))
        return results
