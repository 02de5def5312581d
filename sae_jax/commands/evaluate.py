"""`sae-jax evaluate`: measure saved SAEs on data that they were not trained on."""

from typing import Any

from etils import epath

from sae_jax.api.evaluation import evaluate_inputs
from sae_jax.config.schema import EvaluateConfig
from sae_jax.loading.evaluation_inputs import EvaluationInputs
from sae_jax.report.page import render_page
from sae_jax.runtime.runs import open_run


def run(config: EvaluateConfig, out: epath.PathLike) -> dict[str, Any]:
    inputs = EvaluationInputs(config, out)
    with open_run(out, "evaluate") as current_run:
        requested_config, config = config, current_run.reconcile_config(config, inputs.compute_fingerprints)
        if stored_results := current_run.read_results():
            return stored_results
        split, reader = inputs.prepare_split(config, current_run.output_directory), inputs.load_reader(config)
        config = inputs.apply_defaults(config, split)
        current_run.write_config(requested_config, config, inputs.compute_fingerprints)
        results = evaluate_inputs(inputs, reader, split, config)
        current_run.finish(results, render_page("evaluate", config, results))
        return results
