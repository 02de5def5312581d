"""The programs of a training run, traced from shapes alone."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P
from jax.stages import Traced
from jaxtyping import PyTree

from sae_jax.config.loading import require_resolved
from sae_jax.data.rows import RowBatch
from sae_jax.evaluation.losses import compute_spliced_losses, compute_summed_loss
from sae_jax.evaluation.step import Splice, run_clean_pass, run_sae_pass, run_spliced_pass
from sae_jax.models.architecture import Architecture
from sae_jax.models.hooks import Site
from sae_jax.models.layout import build_layout
from sae_jax.probing.activations import ACTIVATION_SPECS, Reader, add_entry_sites
from sae_jax.runtime.sharding import ALL, with_shardings
from sae_jax.sae.kernels import get_default_kernels
from sae_jax.training.dispatch import get_step_shapes, trace_step
from sae_jax.training.job import TrainingJob
from sae_jax.training.shuffle import fill_buffer
from sae_jax.training.step import extract_sae


@dataclasses.dataclass(frozen=True)
class Phase:
    resident_arrays: dict[str, PyTree]
    """Shapes of the arrays that are resident on the devices throughout the phase."""
    programs: dict[str, Traced]


def trace_phases(
    job: TrainingJob, architecture: Architecture | None, is_model_sharded: bool
) -> dict[str, Phase]:
    """Without an architecture, the data are stored activations."""
    mesh = job.mesh

    def build_reader(sites: tuple[Site, ...], depth: int | None) -> Reader:
        if architecture is None:
            return Reader()
        layout = build_layout(
            architecture,
            require_resolved(job.config.model.dtype),
            depth,
            mesh.size if is_model_sharded else 1,
        )
        return Reader(with_shardings(layout, layout.get_specs(), mesh), sites)

    shape = (job.chunk_row_count, job.schedule.context)
    content = (shape, jnp.int32) if architecture else ((*shape, job.width), jnp.float32)
    rows = RowBatch(
        *with_shardings([jax.ShapeDtypeStruct(*part) for part in (content, (shape, bool))], P(ALL), mesh)
    )
    training_reader = build_reader(job.sites, max(job.sites).layer + 1)
    buffer = job.get_buffer_shapes()
    states = job.get_state_shapes()
    # The largest SAE's programs stand for every SAE's.
    spec, state = max(
        zip(job.sae_specs, states, strict=True), key=lambda pair: (pair[0].latent_count, pair[0].k)
    )
    training_shapes = {"model": training_reader, "shuffle": buffer, "SAEs and optimiser": states}
    if rounded_rows := get_step_shapes(job, spec)[1].rows:
        training_shapes["bfloat16 rows"] = rounded_rows
    training = Phase(
        training_shapes,
        {"read": fill_buffer.trace(buffer, 0, training_reader, rows, mesh), "step": trace_step(job, spec)},
    )

    evaluation_reader = build_reader(add_entry_sites(job.sites), None)
    sae_shapes = (
        extract_sae.eval_shape(sae_state, spec.dictionary_type, spec.k, mesh)
        for sae_state in (state, *states)
    )
    sae, *saes = (with_shardings(shapes, shapes.get_specs(), mesh) for shapes in sae_shapes)
    programs = {"clean pass": run_clean_pass.trace(evaluation_reader, rows, mesh)}
    activations, clean = with_shardings(programs["clean pass"].out_info, (ACTIVATION_SPECS, P(ALL)), mesh)
    site_indices = tuple(map(evaluation_reader.get_site_index, spec.sites.distinct))
    programs["SAE"] = run_sae_pass.trace(
        activations,
        site_indices,
        (1.0,) * len(site_indices),
        sae,
        spec.sites.indices,
        get_default_kernels(platform=job.platform),
        job.execution.max_score_count,
        mesh,
    )
    reconstruction, mask = with_shardings(programs["SAE"].out_info[1:], P(ALL), mesh)
    activation_shapes = [activations, reconstruction]
    if evaluation_reader.decoder is not None:
        spliced, splice = [clean] * len(saes), Splice.from_sites(evaluation_reader, spec.sites.targets)
        programs["splice"] = run_spliced_pass.trace(
            evaluation_reader, rows, activations, splice, reconstruction, mask, 1.0, mesh
        )
        programs["losses"] = compute_spliced_losses.trace(
            evaluation_reader.decoder, rows, mask, clean, spliced, mesh
        )
        programs["zero-ablated loss"] = compute_summed_loss.trace(
            evaluation_reader.decoder, rows, mask, clean, True, mesh
        )
        activation_shapes += [clean, spliced, [clean] * len(job.sites)]
    evaluation = Phase({"model": evaluation_reader, "SAEs": saes, "activations": activation_shapes}, programs)
    return {"training": training, "evaluation": evaluation}
