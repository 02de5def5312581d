"""First-order estimates of what removing each feature, error, neuron or coordinate does to a readout."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jaxtyping import Array, Float, Int

from sae_jax.control.sweep import Sweep
from sae_jax.models.decoder import Decoder
from sae_jax.models.hooks import Activation, Component, Offsets, Site
from sae_jax.probing.lens import SHORT_ROW_LENGTHS, Lens
from sae_jax.probing.prompt_table import compute_readouts
from sae_jax.probing.segments import PerToken, pack_segments
from sae_jax.probing.token_table import round_up_to_power_of_two
from sae_jax.runtime.execution import get_execution_config

BASELINE_COMPONENTS = {"neurons": Component.NEURONS, "residual_coordinates": Component.RESID_POST}
MIN_READ_COUNT, ENTRY_TILE = 8, 512


class Estimates(NamedTuple):
    features: list[scipy.sparse.csr_array]
    """For each SAE, [tokens, latents]."""
    feature_sizes: list[scipy.sparse.csr_array]
    """Each feature's squared norm, over that of the activation that it is part of."""
    errors: Float[np.ndarray, "saes tokens"]
    baselines: dict[str, Float[np.ndarray, "layers groups units"]]
    """For each of `BASELINE_COMPONENTS` at `list_baseline_layers`, summed over each group's tokens."""


def list_baseline_layers(lens: Lens) -> list[int]:
    return sorted(set(lens.layers))


def estimate_removals(sweep: Sweep, groups: PerToken, group_count: int) -> Estimates:
    """Run one backward pass over the sweep's prompts. A token of a negative group is in none."""
    lens, table, positions = sweep.lens, sweep.table, sweep.encoded.positions
    entry_layer = Site(min(lens.layers), Component.NEURONS).entry_layer
    is_contrast, layers = not table.weights.sum(1).any(), list_baseline_layers(lens)
    codes = [sweep.encoded.get_scaled_codes(sae) for sae in range(len(lens.saes))]
    errors, baseline_sums = np.zeros((len(lens.saes), len(positions))), None
    sizes = [sae_codes.copy() for sae_codes in codes]
    for matrix in sizes:
        matrix.data **= 2
    is_short = len(positions) <= SHORT_ROW_LENGTHS[0]
    row_length = max(round_up_to_power_of_two(table.tokens.max_length), SHORT_ROW_LENGTHS[not is_short])
    # A backward pass keeps every block's activations, and a gradient for every neuron.
    chunk_token_count = row_length if is_short else get_execution_config().chunk_token_count // 4
    no_shared_prefixes = np.zeros((positions == 0).sum(), int)
    for chunk in pack_segments(positions, no_shared_prefixes, row_length, chunk_token_count):
        tokens, cells = (
            np.arange(len(positions))[chunk.covered],
            np.ravel_multi_index(chunk.cells, chunk.tokens.shape),
        )
        cell_groups, is_read = np.full(chunk.tokens.size, -1), table.is_read[tokens]
        cell_groups[cells] = groups[tokens]
        padding = max(round_up_to_power_of_two(int(is_read.sum())), MIN_READ_COUNT) - is_read.sum()
        reads = (
            np.pad(part[is_read], [(0, padding)] + [(0, 0)] * (part.ndim - 1))
            for part in (cells, table.targets[tokens], table.weights[tokens])
        )
        gradients, sums = _compute_gradients(
            lens.model.decoder,
            sweep.read_entry(entry_layer, chunk.tokens),
            positions[chunk.tokens],
            cell_groups,
            *reads,
            sites=tuple(sweep.sites),
            layers=tuple(layers),
            group_count=round_up_to_power_of_two(max(group_count, 2)),
            is_contrast=is_contrast,
        )
        baseline_sums = sums if baseline_sums is None else jax.tree.map(jnp.add, baseline_sums, sums)
        for index, (sae, site) in enumerate(zip(lens.saes, lens.sites, strict=True)):
            gradient, activation = gradients[sweep.sites.index(site)], sweep.read_site(site, chunk.tokens)
            error = sweep.get_errors(index).read(chunk.tokens)
            errors[index, tokens] = -np.asarray(_compute_token_dots(error, gradient))[chunk.cells]
            offsets = codes[index].indptr[chunk.covered.start : chunk.covered.stop + 1]
            entry_cells = np.repeat(cells, np.diff(offsets))
            for start in range(0, len(entry_cells), ENTRY_TILE):
                part = np.arange(start, min(start + ENTRY_TILE, len(entry_cells)))
                padded = np.resize(part, ENTRY_TILE)
                latents = codes[index].indices[offsets[0] + padded]
                slopes, relative_norms = _compare_rows(
                    sae.device_weights.decoder, latents, gradient, activation, entry_cells[padded]
                )
                codes[index].data[offsets[0] + part] *= -np.asarray(slopes)[: len(part)]
                sizes[index].data[offsets[0] + part] *= np.asarray(relative_norms)[: len(part)]
    assert baseline_sums is not None
    return Estimates(
        codes,
        sizes,
        errors,
        {name: np.asarray(sums)[:, :group_count] for name, sums in baseline_sums.items()},
    )


@functools.partial(jax.jit, static_argnames=("sites", "layers", "group_count", "is_contrast"))
def _compute_gradients(
    decoder: Decoder,
    hidden: Activation,
    positions: Int[Array, "rows context"],
    groups: Int[Array, " cells"],
    read_cells: Int[Array, " reads"],
    targets: Int[Array, "reads 2"],
    weights: Float[Array, "reads 2"],
    *,
    sites: tuple[Site, ...],
    layers: tuple[int, ...],
    group_count: int,
    is_contrast: bool,
) -> tuple[list[Activation], dict[str, Float[Array, "layers groups units"]]]:
    """Return the readout's gradient at each of `sites`, and the baselines' estimates by group."""
    stream = decoder.embed_packed(jnp.zeros_like(positions), positions).replace(hidden=hidden)

    def compute_readout(offsets: Array, factors: dict[str, Array]) -> Float[Array, ""]:
        # The derivative by a relative offset is the activation times its gradient.
        hooks = (
            Offsets.of(sites, offsets),
            *(
                Offsets.of([Site(layer, component) for layer in layers], factors[name], is_relative=True)
                for name, component in BASELINE_COMPONENTS.items()
            ),
        )
        final = decoder.run(stream, hooks, layers[0])[0].hidden.reshape(-1, hidden.shape[-1])
        return compute_readouts(decoder, final[read_cells], targets, weights, is_contrast).sum()

    factors = {
        name: jnp.zeros((len(layers), *positions.shape, component.get_width(decoder.architecture)))
        for name, component in BASELINE_COMPONENTS.items()
    }
    gradients, products = jax.grad(compute_readout, (0, 1))(jnp.zeros((len(sites), *hidden.shape)), factors)

    def sum_by_group(layer_products: Activation) -> Float[Array, "groups units"]:
        return -jax.ops.segment_sum(layer_products.reshape(len(groups), -1), groups, group_count)

    return list(gradients), jax.tree.map(jax.vmap(sum_by_group), products)


@jax.jit
def _compute_token_dots(first: Activation, second: Activation) -> Float[Array, "rows context"]:
    return (first * second).sum(-1)


@jax.jit
def _compare_rows(
    rows: Float[Array, "latents width"],
    latents: Int[Array, " entries"],
    gradient: Activation,
    activation: Activation,
    cells: Int[Array, " entries"],
) -> tuple[Float[Array, " entries"], Float[Array, " entries"]]:
    """Return each row's dot product with its cell's gradient, and its squared norm over the activation's."""
    directions, gradients = rows[latents], gradient.reshape(-1, rows.shape[1])[cells]
    squared_norms = jnp.square(activation).sum(-1).ravel()[cells]
    return (directions * gradients).sum(1), jnp.square(directions).sum(1) / squared_norms
