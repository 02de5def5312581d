"""`sae-jax harvest`: save the activations that pass the token mask, one .npy file for each layer."""

from typing import Any

from etils import epath

from sae_jax.api.harvest import SPARE_FRACTION, harvest_activations
from sae_jax.config.loading import with_defaults
from sae_jax.config.schema import TrainConfig
from sae_jax.errors import UserError
from sae_jax.loading.inputs import Inputs, load_split
from sae_jax.loading.training_runs import open_training_run, split_training_data
from sae_jax.report.page import render_page


def run(config: TrainConfig, out: epath.PathLike) -> dict[str, Any]:
    inputs = Inputs.for_training(config, out)
    if inputs.source is None:
        raise UserError("harvest runs a model over text, and data.train holds activations already")
    with open_training_run(out, "harvest", config, inputs, latent_divisor=config.mesh.model or 1) as (
        current_run,
        resolved_config,
    ):
        if stored_results := current_run.read_results():
            return stored_results
        resolved_config = with_defaults(resolved_config, {"eval.tokens": None if config.data.held_out else 0})
        directory = current_run.output_directory
        split = load_split(split_training_data(inputs, resolved_config, directory, SPARE_FRACTION), directory)
        current_run.write_config(config, resolved_config, inputs.compute_fingerprints)
        results = harvest_activations(inputs, resolved_config, split, directory / "activations")
        current_run.finish(results, render_page("harvest", resolved_config, results))
        return results
