"""The kernels with one program per latent. Each sums the latent's gradient, and writes or applies it."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from sae_jax.sae.kernels.base import LatentGradient, PerLatent, ProductRows, SparseGradient
from sae_jax.sae.kernels.fused_gpu.entries import LatentEntries, group_entries
from sae_jax.sae.kernels.fused_gpu.launch import Program, Ref, launch_kernel
from sae_jax.sae.update import EncoderForm, Restarts, RowState, StepSize, update_rows

BLOCK_SIZE = 2
"""The entries that a program loads at once."""


def sum_gradient(gradient: SparseGradient, form: EncoderForm) -> LatentGradient:
    latent_count = len(gradient.latent_segments)
    decoder, encoder = (
        jax.ShapeDtypeStruct((latent_count, factor.shape[-1]), jnp.float32)
        for factor in (gradient.output_gradients, gradient.mapped_inputs)
    )
    output_types = LatentGradient(decoder, encoder, *_get_scalar_types(gradient))  # type: ignore[arg-type]
    kernel = functools.partial(_gradient_kernel, form=form)
    return launch_kernel(kernel, latent_count, group_entries(gradient), output_types)[0]


def apply_gradient(
    gradient: SparseGradient,
    form: EncoderForm,
    state: RowState,
    rows: ProductRows,
    step_size: StepSize,
    restarts: Restarts,
) -> tuple[RowState, ProductRows, tuple[PerLatent, PerLatent | None]]:
    """Update `state` and `rows` in place. Also return the encoder bias's and the thresholds' gradients."""
    restart_sources = jnp.where(restarts.is_restarted, restarts.source, -1)
    inputs = (group_entries(gradient), jnp.stack(step_size), restart_sources, restarts[2:])
    scalar_gradients, (state, rows) = launch_kernel(
        functools.partial(_update_kernel, form=form),
        len(state.decoder),
        inputs,
        _get_scalar_types(gradient),
        (state, rows),
    )
    return state, rows, scalar_gradients


def _gradient_kernel(
    program: Program, entries: LatentEntries, outputs: LatentGradient, _: tuple[()], *, form: EncoderForm
) -> None:
    _store(outputs, entries.latents[program.index], _sum_entries(program, entries, form))


def _update_kernel(
    program: Program,
    inputs: tuple[Ref, ...],
    outputs: tuple[Ref, Ref],
    state: tuple[RowState, ProductRows],
    *,
    form: EncoderForm,
) -> None:
    entries, step_size, restart_sources, restart_refs = inputs
    latent = entries.latents[program.index]
    source = restart_sources[latent]
    gradient = _sum_entries(program, entries, form)
    _store(outputs, latent, gradient[2:])

    def update(is_restarted: bool) -> None:
        old = RowState(*(program.load_row(ref, latent) for ref in state[0]))
        restart_rows = old[:2]
        if is_restarted:
            restart_rows = (
                program.load_row(restart_refs[0], source),
                program.load_row(restart_refs[1], source),
            )
        scalars = StepSize(step_size[0], step_size[1])
        new = update_rows(
            form, old, gradient[:2], scalars, is_restarted, restart_rows, lambda a, b: (a * b).sum()
        )
        # A unit row is never below -2. The maximum stops the compiler from fusing the normalisation into this
        # sum, whose rounding must equal that of the rows that a resumed run derives from the checkpoint.
        encoder = form.compose_encoder(jnp.maximum(new.decoder, -2), new.encoder_weights)
        _store(state, latent, (new, ProductRows(new.decoder, encoder)))

    # As two branches, the usual case holds no registers for the restart rows.
    jax.lax.cond(source >= 0, lambda: update(True), lambda: update(False))


def _sum_entries(program: Program, entries: LatentEntries, form: EncoderForm) -> LatentGradient:
    rank, frequent = program.index, entries.frequent
    start, stop, segment = entries.starts[rank], entries.stops[rank], entries.segments[rank]

    def add_block(block: Int[Array, ""], sums: LatentGradient) -> LatentGradient:
        for offset in range(BLOCK_SIZE):
            entry = start + block * BLOCK_SIZE + offset
            index = jnp.minimum(entry, stop - 1)
            value, score_gradient, threshold_gradient = jax.tree.map(
                lambda ref, entry=entry, index=index: jnp.where(entry < stop, ref[index], 0.0),
                (entries.values, entries.score_gradient, entries.threshold_gradient),
            )
            token = entries.tokens[index]
            term = LatentGradient(
                value * program.load_row(entries.output_gradients, segment, token),
                score_gradient * program.load_row(entries.mapped_inputs, token),
                score_gradient,
                threshold_gradient,
            )
            sums = jax.tree.map(jnp.add, sums, term)
        return sums

    def load_frequent(ref: Ref) -> Float[Array, "*width"]:
        return program.load_row(ref, rank) if ref.ndim == 2 else ref[rank]

    def make_zeros(ref: Ref) -> Float[Array, "*width"]:
        return program.make_zero_row(ref.shape[1]) if ref.ndim == 2 else jnp.float32(0)

    initial = jax.lax.cond(
        rank < frequent.decoder.shape[0],
        lambda: jax.tree.map(load_frequent, frequent),
        lambda: jax.tree.map(make_zeros, frequent),
    )
    sums = jax.lax.fori_loop(0, jax.lax.div(stop - start + BLOCK_SIZE - 1, BLOCK_SIZE), add_block, initial)
    return sums._replace(decoder=sums.decoder + sums.encoder_weights) if form.is_tied else sums


def _store(refs: object, latent: Int[Array, ""], values: object) -> None:
    for ref, value in zip(jax.tree.leaves(refs), jax.tree.leaves(values), strict=True):
        ref[latent] = value.astype(ref.dtype)


def _get_scalar_types(gradient: SparseGradient) -> tuple[jax.ShapeDtypeStruct, jax.ShapeDtypeStruct | None]:
    per_latent = jax.ShapeDtypeStruct(gradient.latent_segments.shape, jnp.float32)
    return per_latent, None if gradient.threshold_gradient is None else per_latent
