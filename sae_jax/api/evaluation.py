"""The held-out metrics of saved SAEs, in the form of results.json."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from jax.sharding import Mesh

from sae_jax.config.schema import EvaluateConfig
from sae_jax.data.rows import Span
from sae_jax.data.split import Split, count_tokens
from sae_jax.evaluation.held_out import ShardedSae, compute_metrics
from sae_jax.features.recurrence import compare_seeds
from sae_jax.features.sparse_probing import fit_sparse_probes
from sae_jax.loading.evaluation_inputs import EvaluationInputs
from sae_jax.models.language_model import LanguageModel
from sae_jax.probing.activations import Reader, measure_max_norms
from sae_jax.probing.fit import get_site, get_sites
from sae_jax.probing.lens import Lens
from sae_jax.runtime import hosts
from sae_jax.runtime.progress import create_progress_bar
from sae_jax.runtime.sharding import shard_arrays
from sae_jax.sae.autoencoder import Autoencoder
from sae_jax.sae.sae import Sae


def evaluate_saes(reader: Reader, saes: Mapping[str, Sae], split: Split, mesh: Mesh) -> dict[str, Any]:
    """`saes` are keyed by their paths."""
    sharded = _shard_saes(list(saes.values()), reader, split, mesh)
    all_metrics = evaluate_with_progress(reader, sharded, split.held_out, mesh)
    entries = [
        {**describe_sae(sae, path), "max_norm": sharded_sae.max_norms[0], **metrics}
        for (path, sae), sharded_sae, metrics in zip(saes.items(), sharded, all_metrics, strict=True)
    ]
    weights = {entry["name"]: sae.weights for entry, sae in zip(entries, sharded, strict=True)}
    return {
        "saes": entries,
        "overlap_dropped": split.overlap_count,
        "recurrence": measure_recurrence(weights),
    }


def evaluate_inputs(
    inputs: EvaluationInputs, reader: Reader, split: Split, config: EvaluateConfig
) -> dict[str, Any]:
    """Return the held-out metrics and, if `config` names a concept, each SAE's sparse probes."""
    results = evaluate_saes(reader, inputs.saes, split, inputs.mesh)
    if inputs.concept and inputs.source and reader.decoder:
        lens = Lens(
            LanguageModel(inputs.source, reader.decoder), *inputs.saes.values(), context=inputs.context
        )
        probes = fit_sparse_probes(lens, inputs.concept, config.seed, config.data.drop_near_copies)
        for entry, sae_probes in zip(results["saes"], probes, strict=True):
            entry["sparse_probing"] = sae_probes
        results["dropped_rows"] = inputs.concept.dropped_count
    return results


def describe_sae(sae: Sae, path: str) -> dict[str, Any]:
    is_topk = sae.weights.threshold is None
    return {
        "layer": sae.layer,
        "component": sae.origin.component,
        "name": path.rpartition("/")[2],
        "path": path,
        "width": sae.latent_count,
        "k": sae.weights.k if is_topk else None,
        "max_norm": sae.origin.max_norm,
    }


def evaluate_with_progress(
    reader: Reader, saes: Sequence[ShardedSae], spans: Sequence[Span], mesh: Mesh
) -> list[dict[str, Any]]:
    with create_progress_bar("evaluating", count_tokens(spans), "token") as bar:
        return compute_metrics(reader, saes, spans, mesh, bar.update)


def measure_recurrence(saes: Mapping[str, Autoencoder]) -> list[dict[str, Any]]:
    return compare_seeds(
        {name: hosts.fetch_arrays(sae.decoder) for name, sae in saes.items() if "_seed" in name}
    )


def _shard_saes(saes: list[Sae], reader: Reader, split: Split, mesh: Mesh) -> list[ShardedSae]:
    """Shard `saes` over `mesh`, measuring `max_norm` at each site that has no recorded value."""
    measure_once = functools.cache(lambda: measure_max_norms(reader, split.held_out, mesh))

    def shard_sae(sae: Sae) -> ShardedSae:
        sites, recorded = get_sites(sae), {get_site(sae): sae.origin.max_norm}
        max_norms = tuple(
            recorded.get(site) or measure_once()[reader.get_site_index(site)] for site in sites.distinct
        )
        return ShardedSae(shard_arrays(sae.weights, sae.weights.get_specs(), mesh), sites, max_norms)

    return [*map(shard_sae, saes)]
