"""`sae-jax control`: select a few sites, fit their strengths, and score the patch on six axes."""

from typing import Any

from etils import epath

from sae_jax.commands.study import check_one_host
from sae_jax.config.control import ControlConfig
from sae_jax.control.sparse.study import evaluate_control, resolve_control_defaults
from sae_jax.control.sparse.user_directions import load_user_directions
from sae_jax.control.tasks import load_task
from sae_jax.control.tasks.batch import tokenise_task
from sae_jax.errors import UserError
from sae_jax.loading.inputs import fingerprint_model
from sae_jax.loading.saved import open_saes
from sae_jax.models.language_model import load_model
from sae_jax.models.source import ModelSource
from sae_jax.report.page import render_page
from sae_jax.runtime import runs


def run(config: ControlConfig, out: epath.PathLike) -> dict[str, Any]:
    check_one_host()
    saved = open_saes(config.saes, config.layer) if config.saes else None
    if saved and config.own.features:
        saved.check_single()
    references = saved.references if saved else []
    saes = [reference.load() for reference in references]
    user_directions = load_user_directions(config, saes)
    requested_config, config = config, resolve_control_defaults(config, saes)
    if config.model.name is None:
        raise UserError("set --config.model.name: the SAE does not say which model it reads")
    source = ModelSource(config.model.name)
    task = load_task(config.task, source, config.seed, config.data)
    # Report an invalid row before the weights are fetched.
    tokenise_task(task, source)

    tables = {f"task.{key}": getattr(config.task, key) for key in ("pairs", "data", "off_target")}
    tables["own.vector"] = config.own.vector

    def compute_fingerprints(version: int) -> dict[str, Any]:
        sae_fingerprints = {"saes": saved.compute_fingerprints(version)} if saved else {}
        return {**sae_fingerprints, **fingerprint_model(source, version)}

    with runs.open_resolved_run(
        out, "control", requested_config, config, tables, compute_fingerprints
    ) as current_run:
        if stored_results := current_run.read_results():
            return stored_results
        model = load_model(source, config.model.dtype)
        results, interventions = evaluate_control(model, task, config, saes, user_directions)
        if references:
            results["saes"] = [reference.path for reference in references]
        current_run.start()
        for name, intervention in interventions.items():
            intervention.save(current_run.output_directory / "interventions" / f"{name}.json")
        current_run.finish(results, render_page("control", config, results))
        return results
