"""`sae-jax plan`: what a training run needs on a target, from the model's config alone."""

from typing import Any

from etils import epath

from sae_jax.config.loading import with_defaults
from sae_jax.config.schema import PlanConfig
from sae_jax.config.targets import parse_target
from sae_jax.data.budget import DEFAULT_TOKEN_COUNTS
from sae_jax.loading.inputs import Inputs, get_model_defaults, should_shard_model
from sae_jax.models.source import ModelSource
from sae_jax.planning.estimate import estimate_run
from sae_jax.report.page import render_page
from sae_jax.runtime import hosts
from sae_jax.runtime.runs import open_run
from sae_jax.training.job import apply_training_defaults


def run(config: PlanConfig, out: epath.PathLike) -> dict[str, Any]:
    target, requested_config = parse_target(config.target), config
    if target.chip:
        config = with_defaults(config, {"model.dtype": "bfloat16"})
    # Text need not exist yet. Stored activations must, since they give the width.
    if config.model.name and ".npy" not in (config.data.train or "").lower():
        architecture = ModelSource(config.model.name).architecture
        width, defaults = architecture.width, get_model_defaults(config, architecture)
    else:
        inputs = Inputs(config.model.name, config.data, config.seed)
        architecture, width, defaults = None, inputs.width, inputs.get_defaults(config)
    config = apply_training_defaults(
        with_defaults(config, {**defaults, "train.tokens": DEFAULT_TOKEN_COUNTS["train.tokens"]}), width
    )
    memory = target.chip.usable_memory if target.chip else None
    is_model_sharded = bool(
        architecture and target.devices > 1 and should_shard_model(config.model, architecture, memory)
    )

    with open_run(out, "plan") as current_run:
        current_run.reconcile_config(requested_config)
        results = hosts.run_on_first_host(lambda: estimate_run(config, architecture, width, is_model_sharded))
        current_run.write_config(requested_config, config)
        current_run.finish(results, render_page("plan", config, results))
        return results
