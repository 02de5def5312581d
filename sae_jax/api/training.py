"""A training run from its config to its directory: SAEs, their held-out metrics, and the report."""

import dataclasses
import functools
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from etils import epath

from sae_jax.api.evaluation import describe_sae, evaluate_with_progress, measure_recurrence
from sae_jax.api.sae_view import Texts, write_texts
from sae_jax.config.loading import build_config, with_defaults
from sae_jax.config.schema import TrainConfig
from sae_jax.data.hashes import DataHashes
from sae_jax.data.rows import shuffle_rows
from sae_jax.data.split import TOKEN_DIRECTORY, Split, count_tokens
from sae_jax.errors import UserError
from sae_jax.evaluation.held_out import ShardedSae
from sae_jax.evaluation.metrics import has_failed, make_empty_metrics
from sae_jax.loading.inputs import Inputs, list_activation_files, load_split, move_activations
from sae_jax.loading.private_files import ignore_private_files
from sae_jax.loading.training_runs import open_training_run, split_training_data
from sae_jax.models.language_model import LanguageModel
from sae_jax.probing.provenance import Provenance
from sae_jax.report.card import render_card
from sae_jax.report.page import render_page
from sae_jax.runtime import files, hosts
from sae_jax.runtime.runs import Run
from sae_jax.sae.files import load_sae, save_sae
from sae_jax.sae.sae import Sae
from sae_jax.training.job import (
    TrainingJob,
    apply_training_defaults,
    get_common_latent_divisor,
    list_sae_specs,
)
from sae_jax.training.loop import run_training_loop
from sae_jax.training.step import TrainState, extract_sae


def train_sae(
    model: LanguageModel | str | None,
    texts: Texts,
    *,
    output_directory: epath.PathLike,
    layer: int | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> Sae:
    """Train one SAE, save and evaluate it in `output_directory`, and return it.

    `texts` is a list, or whatever `data.train` takes. `overrides` takes the other keys of `sae-jax train`.
    The same call resumes a stopped run, and returns a finished run's SAE at once.
    """
    keys: dict[str, Any] = {"model.name": model, "data.train": write_texts(texts), "sae.layers": layer}
    if isinstance(model, LanguageModel):
        keys |= {"model.name": model.source.name, "model.dtype": model.dtype}
    config = build_config(TrainConfig, keys | dict(overrides or {}))
    if any(isinstance(value, tuple) and len(value) > 1 for value in dataclasses.astuple(config.sae)):
        raise UserError("train_sae trains one SAE: for a sweep, use sae-jax train or commands.train.run")
    results = run_training(config, output_directory, model if isinstance(model, LanguageModel) else None)
    if not results.get("passed", True):
        raise UserError(
            f"the SAE's held-out FVU is above 1, so training failed: see {output_directory}/report.html"
        )
    return load_sae(output_directory)


def run_training(
    requested_config: TrainConfig, output_directory: epath.PathLike, loaded_model: LanguageModel | None = None
) -> dict[str, Any]:
    inputs = Inputs.for_training(requested_config, output_directory, loaded_model)
    latent_divisor = get_common_latent_divisor(list_sae_specs(requested_config, inputs.width))
    with open_training_run(output_directory, "train", requested_config, inputs, latent_divisor) as (
        run,
        config,
    ):
        if stored_results := run.read_results():
            return stored_results
        job, split = _prepare_job(run, inputs, requested_config, config)
        saes, entries = _train_and_save(run, job, inputs, split)
        metrics = [make_empty_metrics() for _ in saes]
        if split.held_out:
            reader = inputs.load_reader(job.config.model, job.sites, job.mesh, all_layers=True)
            metrics = evaluate_with_progress(reader, saes, split.held_out, job.mesh)
        results = {
            "saes": [{**entry, **sae_metrics} for entry, sae_metrics in zip(entries, metrics, strict=True)],
            "passed": not any(has_failed(sae_metrics) for sae_metrics in metrics),
            "train_tokens": {span.corpus: span.token_count for span in split.train},
            "steps": job.schedule.step_count,
            "overlap_dropped": split.overlap_count,
            "recurrence": measure_recurrence(
                {spec.name: sae.weights for spec, sae in zip(job.sae_specs, saes, strict=True)}
            ),
        }
        model = inputs.source.name if inputs.source else inputs.provenance.origin.model
        hosts.run_on_first_host(
            lambda: _write_card(run.output_directory, render_card(job.config, model, results))
        )
        run.finish(results, render_page("train", job.config, results))
        return results


def _prepare_job(
    run: Run, inputs: Inputs, requested_config: TrainConfig, config: TrainConfig
) -> tuple[TrainingJob, Split]:
    """Split and tokenise the data on the first start, then resolve the remaining defaults."""
    if run.stored_config:
        split_record = run.stored_config["split"]
    else:
        split_record = split_training_data(inputs, config, run.output_directory)
    split = load_split(split_record, run.output_directory)
    if inputs.source is not None:
        inputs.set_bos(split.train[0].read_bos())
    elif run.stored_config:
        stored_paths = [path for path, _ in list_activation_files(run.stored_config["inputs"])]
        paths = [str(corpus.paths[0]) for corpus in inputs.train + inputs.held_out]
        split = move_activations(split, dict(zip(stored_paths, paths, strict=True)))
    counts = {"train.tokens": count_tokens(split.train), "eval.tokens": count_tokens(split.held_out)}
    config = apply_training_defaults(with_defaults(config, counts), inputs.width)
    job = TrainingJob(config, inputs.width, sum(len(span) for span in split.train))
    config = with_defaults(config, {f"mesh.{axis}": size for axis, size in job.mesh.shape.items()})
    extra_fields = {
        "split": split_record,
        "activation_width": inputs.width,
        "directory": str(run.output_directory),
    }
    run.write_config(requested_config, config, inputs.compute_fingerprints, **extra_fields)
    return job, split


def _train_and_save(
    run: Run, job: TrainingJob, inputs: Inputs, split: Split
) -> tuple[list[ShardedSae], list[dict[str, Any]]]:
    """The optimiser and the model's first layers are freed on return, before evaluation loads the rest."""
    config = job.config
    reader = inputs.load_reader(config.model, job.sites, job.mesh, all_layers=False)
    states = run_training_loop(job, reader, shuffle_rows(split.train, config.seed), run.output_directory)
    provenances = [inputs.provenance]
    if inputs.source is not None:
        provenances = Provenance.from_model(inputs.source, reader, job.schedule.context, job.mesh)
    saes, entries = [], []
    for spec in job.sae_specs:
        state = states.pop(0)
        sae_directory = run.output_directory / "saes" / spec.name
        provenance = provenances[reader.get_site_index(spec.site)]
        max_norms = tuple(float(site.max_norm) for site in state.site_statistics)
        saes.append(
            ShardedSae(extract_sae(state, spec.dictionary_type, spec.k, job.mesh), spec.sites, max_norms)
        )
        model = provenance.origin.model or config.model.name
        sae = provenance.build_sae(
            hosts.fetch_arrays(saes[-1].weights),
            model=model,
            max_norm=max_norms[0],
            **spec.get_origin_fields(),
        )
        hosts.run_on_first_host(
            functools.partial(_save_with_hashes, sae, run.output_directory, sae_directory)
        )
        training_fields = {
            "type": spec.type,
            "k": spec.k,
            "seed": spec.seed,
            "training": _summarise_curves(state),
        }
        entries.append({**describe_sae(sae, os.fspath(sae_directory)), **training_fields})
    return saes, entries


def _save_with_hashes(sae: Sae, run_directory: epath.Path, sae_directory: epath.Path) -> None:
    ignore_private_files(sae_directory)
    DataHashes.load(run_directory / TOKEN_DIRECTORY).save(sae_directory)
    save_sae(sae, sae_directory)


def _write_card(output_directory: epath.Path, card: str) -> None:
    # A run that an earlier release started has no .gitignore yet.
    ignore_private_files(output_directory)
    # Do not overwrite an existing README.md.
    if not (output_directory / "README.md").exists():
        files.write_bytes(output_directory / "README.md", card.encode())


def _summarise_curves(state: TrainState) -> dict[str, Any]:
    """Return the per-interval metrics of the training batches, separate from the held-out metrics."""
    fvu, dead_fraction, resampled, step_counts = np.asarray(state.metric_sums, np.float64).T
    has_steps = step_counts > 0
    return {
        "resampled": int(resampled.sum()),
        "step": np.cumsum(step_counts)[has_steps].astype(int).tolist(),
        "batch_fvu": (fvu[has_steps] / step_counts[has_steps]).round(5).tolist(),
        "idle_share": (dead_fraction[has_steps] / step_counts[has_steps]).round(5).tolist(),
    }
