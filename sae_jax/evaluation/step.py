"""The compiled passes of an evaluation. Each serves every SAE of a run, whatever its layer."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Bool, Float, Int

from sae_jax.data.rows import RowBatch
from sae_jax.models.hooks import Activation, Component, Rewrite, Site
from sae_jax.probing.activations import ACTIVATION_SPECS, Activations, Reader
from sae_jax.probing.mask import compute_joint_mask
from sae_jax.runtime.hardware import DETERMINISTIC_OPTIONS
from sae_jax.runtime.sharding import ALL, DATA, MODEL, map_over_devices
from sae_jax.runtime.tiling import map_rows_in_tiles
from sae_jax.sae.autoencoder import Autoencoder
from sae_jax.sae.kernels import Codes, Kernels, TokenVectors
from sae_jax.sae.sites import DictionarySites

type Mask = Bool[Array, "rows context"]


class MetricSums(NamedTuple):
    token_count: Int[Array, ""]
    outlier_count: Int[Array, ""]
    mean: Float[Array, " width"]
    total_sum_of_squares: Float[Array, ""]
    squared_error: Float[Array, ""]
    firing_counts: Int[Array, " latents"]
    overflow_count: Int[Array, ""]
    masked_count: Int[Array, ""]
    """The number of tokens that fail the token mask, excluding each row's first."""


@jax.jit(static_argnames="mesh", compiler_options=DETERMINISTIC_OPTIONS)
def run_clean_pass(reader: Reader, rows: RowBatch, mesh: Mesh) -> tuple[Activations, Activation | None]:
    """The activations at every site, and the last residual stream."""

    def run_shard(reader: Reader, rows: RowBatch) -> tuple[Activations, Activation | None]:
        activations, stream = reader.run(rows, stop=None)
        return activations, None if stream is None else stream.hidden

    return map_over_devices(run_shard, mesh, (reader.get_specs(), P(ALL)), (ACTIVATION_SPECS, P(ALL)))(
        reader, rows
    )


@jax.jit(
    static_argnames=("sites", "kernels", "max_score_count", "mesh"), compiler_options=DETERMINISTIC_OPTIONS
)
def run_sae_pass(
    activations: Activations,
    site_indices: tuple[int, ...],
    max_norms: tuple[float, ...],
    sae: Autoencoder,
    sites: DictionarySites[int],
    kernels: Kernels,
    max_score_count: int | None,
    mesh: Mesh,
) -> tuple[MetricSums, Activation, Mask]:
    """Return the metric sums, the reconstruction of the targets, and the token mask.

    `site_indices` and `max_norms` have an entry for each of the distinct `sites`.
    """

    def run_shard(
        activations: Activations,
        site_indices: tuple[Array, ...],
        max_norms: tuple[Array, ...],
        sae: Autoencoder,
    ) -> tuple[MetricSums, Activation, Mask]:
        values = [activations.values[index] for index in site_indices]
        mask = compute_joint_mask(values, activations.is_usable, max_norms)
        inputs, targets = sites.join_activations([jnp.where(mask[..., None], x, 0) for x in values])
        return *_reconstruct(
            sae, inputs, targets, mask, activations.is_usable, kernels, max_score_count
        ), mask

    sharded = map_over_devices(
        run_shard, mesh, (ACTIVATION_SPECS, P(), P(), sae.get_specs()), (P(), P(ALL), P(ALL))
    )
    return sharded(activations, site_indices, max_norms, sae)


class Splice(struct.PyTreeNode):
    """The sites that a reconstruction replaces. Layers are data, so one compilation serves them all."""

    layers: tuple[int, ...]
    entry_index: int
    """The index in `Activations.values` of the earliest entry site, from which the model resumes."""
    entry_layer: int
    components: tuple[Component, ...] = struct.field(pytree_node=False)
    entry_component: Component = struct.field(pytree_node=False)

    @classmethod
    def from_sites(cls, reader: Reader, targets: Sequence[Site]) -> Splice:
        entry = min(
            (site.entry for site in targets),
            key=lambda site: (site.layer, site.component is Component.RESID_POST),
        )
        layers, components = zip(*targets, strict=True)
        return cls(layers, reader.get_site_index(entry), entry.layer, components, entry.component)


@jax.jit(static_argnames="mesh", compiler_options=DETERMINISTIC_OPTIONS)
def run_spliced_pass(
    reader: Reader,
    rows: RowBatch,
    activations: Activations,
    splice: Splice,
    reconstruction: Activation,
    mask: Mask,
    scale: Float[Array, ""] | float,
    mesh: Mesh,
) -> Activation:
    """Return the final residual stream, with `scale * reconstruction` spliced in at every target site."""

    def run_shard(
        reader: Reader,
        rows: RowBatch,
        activations: Activations,
        splice: Splice,
        reconstruction: Activation,
        mask: Mask,
        scale: Array,
    ) -> Activation:
        decoder = reader.decoder
        assert decoder is not None
        stream = decoder.embed(jnp.asarray(rows.content), jnp.asarray(rows.is_valid))
        outputs = jnp.split(scale * reconstruction, len(splice.layers), axis=-1)
        edits = tuple(
            Rewrite(layer, jax.tree_util.Partial(jnp.where, mask[..., None], output), component)
            for layer, component, output in zip(splice.layers, splice.components, outputs, strict=True)
        )
        stream = stream.replace(hidden=activations.values[splice.entry_index])
        return decoder.resume(stream, edits, splice.entry_layer, splice.entry_component)[0].hidden

    in_specs = (reader.get_specs(), P(ALL), ACTIVATION_SPECS, P(), P(ALL), P(ALL), P())
    return map_over_devices(run_shard, mesh, in_specs, P(ALL))(
        reader, rows, activations, splice, reconstruction, mask, scale
    )


def _reconstruct(
    sae: Autoencoder,
    inputs: Activation,
    targets: Activation,
    mask: Mask,
    is_usable: Mask,
    kernels: Kernels,
    max_score_count: int | None,
) -> tuple[MetricSums, Activation]:
    local_inputs, local_targets, local_mask = (jax.lax.collapse(x, 0, 2) for x in (inputs, targets, mask))
    # Devices that share a data shard hold different latents, and each needs all of that shard's tokens.
    gathered_inputs, gathered_mask = jax.lax.all_gather((local_inputs, local_mask), MODEL, tiled=True)

    def encode_and_decode(tile: TokenVectors) -> tuple[Codes, TokenVectors]:
        codes = sae.encode(tile, kernels, MODEL)
        return codes, sae.decode(codes, tile, kernels, MODEL)

    if max_score_count is None:
        codes, outputs = encode_and_decode(gathered_inputs)
    else:
        tile_size = max(max_score_count // len(sae.decoder), 1)
        codes, outputs = map_rows_in_tiles(encode_and_decode, tile_size, gathered_inputs)
    reconstruction = outputs.reshape(-1, *local_targets.shape)[jax.lax.axis_index(MODEL)]
    fired = ((codes.values > 0) & gathered_mask[:, None]).astype(jnp.int32)
    firing_counts = jax.lax.psum(jnp.zeros(len(sae.decoder), jnp.int32).at[codes.indices].add(fired), DATA)

    def sum_squares(difference: Float[Array, "tokens width"]) -> Float[Array, ""]:
        return jax.lax.psum(jnp.where(local_mask, jnp.square(difference).sum(-1), 0).sum(), ALL)

    token_count, outlier_count, activation_sum = jax.lax.psum(
        (mask.sum(), (is_usable & ~mask).sum(), local_targets.sum(0)), ALL
    )
    mean = activation_sum / jnp.maximum(token_count, 1)
    total_sum_of_squares, squared_error = (
        sum_squares(local_targets - mean[None]),
        sum_squares(local_targets - reconstruction),
    )
    overflow_count = jax.lax.psum((sae.find_overflows(codes) & gathered_mask).sum(), ALL)
    firing_counts = jax.lax.all_gather(firing_counts, MODEL, tiled=True)
    masked_count = jax.lax.psum((~mask[:, 1:]).sum(), ALL)
    return MetricSums(
        token_count,
        outlier_count,
        mean,
        total_sum_of_squares,
        squared_error,
        firing_counts,
        overflow_count,
        masked_count,
    ), reconstruction.reshape(targets.shape)
