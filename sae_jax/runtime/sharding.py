"""The (data, model) mesh. Tokens are split over `data` and an SAE's latents over `model`."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import PyTree

from sae_jax.config.schema import MeshConfig
from sae_jax.errors import UserError

DATA, MODEL = "data", "model"
ALL = (DATA, MODEL)
"""The language model has no latents, so its rows of text are split over every device."""


def choose_mesh_shape(
    config: MeshConfig,
    device_count: int,
    latent_count: int,
    traffic: Callable[[int, int], float] = lambda data, model: model,
) -> tuple[int, int]:
    """Choose the unset mesh sizes that minimise `traffic(data, model)`."""
    if config.model and latent_count % config.model:
        raise UserError(f"sae.width is {latent_count}, which is not a multiple of mesh.model, {config.model}")
    fixed_size = (config.data or 1) * (config.model or 1)
    mesh_size = fixed_size if config.data and config.model else device_count // fixed_size * fixed_size
    if fixed_size > device_count or (mesh_size < device_count and jax.process_count() > 1):
        raise UserError(
            f"mesh.data x mesh.model is {config.data or 1} x {config.model or 1}, on {device_count} device(s)"
        )
    shapes = [
        (mesh_size // model, model)
        for model in range(1, mesh_size + 1)
        if mesh_size % model == latent_count % model == 0
        and config.model in (None, model)
        and config.data in (None, mesh_size // model)
    ]
    if not shapes:
        raise UserError(
            f"mesh.data leaves {mesh_size // fixed_size} devices for the latents, "
            f"which does not divide {latent_count}"
        )
    return min(shapes, key=lambda shape: traffic(*shape))


def make_mesh(data: int, model: int, devices: Sequence[Any] | None = None) -> Mesh:
    mesh_devices = (devices or jax.devices())[: data * model]
    return jax.make_mesh((data, model), ALL, axis_types=(AxisType.Auto, AxisType.Auto), devices=mesh_devices)


def make_single_device_mesh() -> Mesh:
    return make_mesh(1, 1, jax.local_devices())


def map_over_devices(
    function: Callable[..., Any], mesh: Mesh, in_specs: Any, out_specs: Any
) -> Callable[..., Any]:
    """Run `function` on each device's shards. All collectives are explicit, so XLA inserts none."""
    return jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)


def all_reduce_sum(tree: PyTree, axis: str | tuple[str, ...]) -> PyTree:
    """All-reduce sum over `axis`. Skipped for an axis of size 1, where `psum` would copy the arrays."""
    return tree if jax.lax.axis_size(axis) == 1 else jax.lax.psum(tree, axis)


def shard_arrays(tree: PyTree, specs: PyTree, mesh: Mesh) -> PyTree:
    """Shard over `mesh` the arrays in `tree`, of which every host has a full copy."""

    def shard_array(spec: P, value: Any) -> jax.Array:
        host_array = np.asarray(value)
        return jax.make_array_from_callback(
            host_array.shape, NamedSharding(mesh, spec), lambda index: host_array[index]
        )

    return jax.tree.map(lambda spec, part: jax.tree.map(lambda x: shard_array(spec, x), part), specs, tree)


def with_shardings(shapes: PyTree, specs: PyTree, mesh: Mesh) -> PyTree:
    """Return `shapes` as `ShapeDtypeStruct`s with shardings, without allocating memory."""

    def annotate(spec: P, value: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(value.shape, value.dtype, sharding=NamedSharding(mesh, spec))

    return jax.tree.map(lambda spec, part: jax.tree.map(lambda x: annotate(spec, x), part), specs, shapes)


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
