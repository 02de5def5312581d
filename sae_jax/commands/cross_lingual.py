"""`sae-jax cross_lingual`: the fraction of features that two languages share, by layer."""

from typing import Any

from etils import epath

from sae_jax.commands.study import RANKED_TEXTS_DIRECTORY, Study
from sae_jax.config.studies import CrossLingualConfig
from sae_jax.data.hashes import DataHashes
from sae_jax.data.prompts import read_pairs
from sae_jax.data.tables import format_csv
from sae_jax.features.cross_lingual import compare_languages
from sae_jax.report.page import render_page
from sae_jax.runtime import files


def run(config: CrossLingualConfig, out: epath.PathLike) -> dict[str, Any]:
    pairs, study = read_pairs(config.pairs, config.data.encoding, config.sharing.pairs), Study(config)
    with study.open_run("cross_lingual", out, {"pairs": config.pairs}) as current_run:
        results, feature_rows = compare_languages(study.lens, pairs, config.sharing, config.seed)
        results["saes"] = study.sae_paths
        table = [{key: _format_cell(value) for key, value in row.items()} for row in feature_rows]
        current_run.start()
        DataHashes.from_texts(text for side in pairs.sentences.values() for text in side).save(
            current_run.output_directory / RANKED_TEXTS_DIRECTORY
        )
        files.write_bytes(current_run.output_directory / "features.csv", format_csv(table))
        current_run.finish(results, render_page("cross_lingual", study.config, results))
        return results


def _format_cell(value: Any) -> Any:
    if isinstance(value, dict):
        value = [f"{name} {fraction}" for name, fraction in value.items()]
    return " | ".join(value) if isinstance(value, list) else value
