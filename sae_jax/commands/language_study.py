"""`sae-jax language_study`: train SAEs and run each cross-lingual command in its own subdirectory."""

from typing import Any

from etils import epath

from sae_jax.commands import browse, causal_test, cross_lingual, steer, train
from sae_jax.commands.study import check_one_host
from sae_jax.config import studies
from sae_jax.config.loading import convert_config, with_defaults
from sae_jax.config.schema import TrainConfig
from sae_jax.control.causal_test.planning import DEFAULT_FEATURE_COUNT
from sae_jax.data.prompts import read_pairs
from sae_jax.errors import UserError
from sae_jax.loading.inputs import Inputs
from sae_jax.report.page import render_page
from sae_jax.runtime import files, runs

BROWSE_PAIR_COUNT, STEER_PAIR_COUNT = 2000, 4
STEPS: dict[str, Any] = {
    "cross_lingual": (cross_lingual.run, studies.CrossLingualConfig),
    "browse": (browse.run, studies.BrowseConfig),
    "causal_test": (causal_test.run, studies.CausalTestConfig),
    "steer": (steer.run, studies.SteerConfig),
}


def run(config: studies.LanguageStudyConfig, out: epath.PathLike) -> dict[str, Any]:
    check_one_host()
    config = with_defaults(config, {"test.features": DEFAULT_FEATURE_COUNT})
    pairs = read_pairs(config.pairs, config.data.encoding, config.sharing.pairs + config.test.prompts)
    fingerprints = Inputs.for_training(config, out).compute_fingerprints
    with runs.open_resolved_run(
        out, "language_study", config, config, {"pairs": config.pairs}, fingerprints
    ) as current_run:
        results: dict[str, Any] = {
            "train": train.run(
                convert_config(TrainConfig, config, {}), current_run.output_directory / "train"
            )
        }
        current_run.start()

        def run_step(name: str, overrides: dict[str, Any]) -> None:
            (command, config_class), results_path = (
                STEPS[name],
                current_run.output_directory / name / runs.RESULTS,
            )
            step_config = convert_config(
                config_class,
                config,
                {"saes": current_run.output_directory / "train", "layer": None, **overrides},
            )
            results[name] = (
                files.read_json(results_path)
                if results_path.exists()
                else command(step_config, results_path.parent)
            )

        # Hold some pairs out of the ranking, so that `causal_test` has unseen pairs.
        run_step("cross_lingual", {"sharing.pairs": len(pairs) - min(config.test.prompts, len(pairs) // 2)})
        layers = [row for row in results["cross_lingual"]["layers"] if config.layer in (None, row["layer"])]
        best_layer, ranking_directory = (
            max(layers, key=lambda row: row["share"] or 0),
            current_run.output_directory / "cross_lingual",
        )
        sample_overrides = {"eval.tokens": studies.SampleConfig().tokens}
        run_step(
            "browse",
            {
                "features": ranking_directory if best_layer["shared"] else None,
                "sharing.pairs": BROWSE_PAIR_COUNT,
                **sample_overrides,
            },
        )

        prompts_path = current_run.output_directory / "prompts.jsonl"
        sentences = (text for side in pairs.sentences.values() for text in side[-STEER_PAIR_COUNT:])
        files.write_json_lines(prompts_path, ({"prompt": text} for text in sentences), config.data.encoding)
        results["not_run"] = {}
        step_overrides = {
            "causal_test": {"features": ranking_directory},
            "steer": {"feature": ranking_directory, "prompts": prompts_path, **sample_overrides},
        }
        for name, overrides in step_overrides.items():
            try:
                run_step(name, {"layer": best_layer["layer"], **overrides})
            except UserError as error:
                # Having no testable shared feature is a result, and the other reports remain valid.
                results["not_run"][name] = str(error)
        current_run.finish(results, render_page("language_study", config, results))
        return results
