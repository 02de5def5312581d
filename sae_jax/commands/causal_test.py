"""`sae-jax causal_test`: write a plan, then ablate and steer its features against their controls."""

from typing import Any

from etils import epath

from sae_jax.commands.study import FeatureSelection, Study, is_attribution_run
from sae_jax.config.loading import update_config, with_defaults
from sae_jax.config.studies import SHARED, CausalTestConfig
from sae_jax.control.causal import compute_results, void_verdicts
from sae_jax.control.causal_test import preparation
from sae_jax.control.causal_test.planning import get_default_feature_count
from sae_jax.control.causal_test.stored_plan import load_plan, save_plan
from sae_jax.control.causal_test.vector import read_vector
from sae_jax.control.decision import FAILED_CALIBRATION
from sae_jax.control.judges import make_judges
from sae_jax.control.judges.calibration import calibrate_judge
from sae_jax.control.judges.function import JudgeFunction, resolve_function
from sae_jax.data.hashes import DataHashes
from sae_jax.data.prompts import read_labelled
from sae_jax.data.tables import format_csv
from sae_jax.errors import UserError
from sae_jax.probing.lens import FeatureId
from sae_jax.report.causal_figures import draw_figures
from sae_jax.report.causal_method import describe_method
from sae_jax.report.page import render_page
from sae_jax.runtime import files

PLAN = "plan.json"


def run(config: CausalTestConfig, out: epath.PathLike, judge: JudgeFunction | None = None) -> dict[str, Any]:
    """`judge` overrides `config.judge`."""
    if not (config.saes or config.own.vector):
        raise UserError("set --config.saes, or --config.own.vector")
    feature_count = get_default_feature_count(is_attribution_run(config.features), config.test.ablate_jointly)
    study = Study(config := with_defaults(config, {"test.features": feature_count}))
    vector = read_vector(config.own.vector, study.source.architecture.width) if config.own.vector else None
    selection = _select_features(study)
    sae_indices, candidates = preparation.find_used_saes(selection.features) if selection else ([0], None)
    if selection and selection.command is None:
        config = update_config(config, {"test.features": len(selection.features)})
    judge = resolve_function(config.judge, judge)
    is_judged = judge is not None or config.judge.is_configured
    labelled = read_labelled(config.judge.labelled, config.data, None) if config.judge.labelled else None
    tables = {
        "pairs": config.pairs,
        "prompts": config.prompts,
        "judge.labelled": config.judge.labelled,
        "own.vector": config.own.vector,
    }
    with study.open_run("causal_test", out, tables, judge) as current_run:
        if stored_results := current_run.read_results():
            return stored_results
        directory = current_run.output_directory
        # A plan is fixed once it is stored, even if this release would sample other prompts.
        plan = load_plan(directory / PLAN) if (directory / PLAN).exists() else None
        if plan and bool(plan.judge) != is_judged:
            raise UserError(f"{directory} holds another plan: choose another --out")
        if plan is None or vector is not None:
            ranked_hashes = selection.hashes if selection else DataHashes()
            split = preparation.load_prompt_split(config, ranked_hashes, selection is None, is_judged)
        # The rubric must not be derived from the calibration rows.
        judges = (
            make_judges(config.judge, None, directory, judge, study.load_other_model) if is_judged else []
        )
        if vector is None:
            lens = study.build_lens(sae_indices)
        else:
            lens = preparation.build_vector_lens(study.model, vector, split, config)
        if plan is None:
            identity = judges and (config.judge.function or judges[0].judge.identity)
            judge_settings = {"identity": identity, "length": config.length} if judges else None
            plan = preparation.plan_test(lens, candidates, split, config, judge_settings)
            current_run.start()
            save_plan(plan, directory / PLAN)

        results, rows = compute_results(lens, plan, *judges[:1])
        if len(sae_indices) > 1:
            results["saes"] = [study.sae_paths[index] for index in sae_indices]
        if judges:
            results["calibration"] = labelled and calibrate_judge(judges, labelled, config.judge, config.seed)
            if labelled and results["calibration"]["failure"]:
                void_verdicts(results, FAILED_CALIBRATION)
        files.write_bytes(directory / "rows.csv", format_csv(rows))
        files.write_bytes(directory / "method.txt", f"{describe_method(results)}\n".encode())
        for index, figure in enumerate(draw_figures(results), start=1):
            files.write_bytes(directory / f"figure_{index}.svg", figure.svg)
        current_run.finish(results, render_page("causal_test", study.config, results))
        return results


def _select_features(study: Study[CausalTestConfig]) -> FeatureSelection | None:
    """Return None if the features are the shared ones, which are ranked while planning."""
    config = study.config
    if config.own.vector:
        return FeatureSelection([FeatureId(0, 0)], DataHashes())
    if not study.identifies_saes(config.features):
        study.saved.check_single()
    if config.features == SHARED and config.pairs:
        return None
    return study.select_features(config.features, ablation_sign=config.test.ablation_sign)
