"""Launches a kernel body through Pallas Mosaic GPU or, on a CPU, through Pallas's interpreter."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax

# Lowering a kernel imports this, which changes JAX's cache key, so the step would be compiled twice.
import jax.experimental.pallas.fuser
import jax.numpy as jnp
from jax import pallas as pl
from jax.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int, PyTree

THREAD_COUNT = 128
"""Threads per program, which is one warpgroup. A row is split evenly over them."""
WARP_SIZE = 32
MAX_VECTOR_SIZE = 4

type Ref = Any


@dataclasses.dataclass(frozen=True)
class Program:
    """One instance of a kernel."""

    index: Int[Array, ""]
    is_interpreted: bool

    def load_row(self, ref: Ref, *index: Any) -> Float[Array, " width"]:
        if self.is_interpreted:
            return ref[index].astype(jnp.float32)
        row = ref.at[index]
        return plgpu.load(row, layout=_get_row_layout(*row.shape), optimized=False).astype(jnp.float32)

    def make_zero_row(self, width: int) -> Float[Array, " width"]:
        zeros = jnp.zeros(width, jnp.float32)
        return zeros if self.is_interpreted else plgpu.layout_cast(zeros, _get_row_layout(width))


def get_vector_size(width: int) -> int:
    return math.gcd(width // THREAD_COUNT, MAX_VECTOR_SIZE)


def _get_row_layout(width: int) -> Any:
    """Each thread holds short vectors. Unlike `WG_STRIDED`, a tiled layout always gets vector accesses."""
    size = get_vector_size(width)
    if size == 1:
        # A tiled store of single bfloat16 values does not lower.
        return plgpu.Layout.WG_STRIDED((width,), vec_size=1)
    tiling = plgpu.Tiling(((THREAD_COUNT * size,), (WARP_SIZE * size,), (size,)))
    return plgpu.Layout.TILED(tiling, warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1)


def launch_kernel(
    kernel: Callable[..., None], program_count: int, inputs: PyTree, output_types: PyTree, state: PyTree = ()
) -> tuple[PyTree, PyTree]:
    """Run `kernel(program, inputs, outputs, state)` on pytrees of references. `state` is updated in place.

    Return the outputs and the new state. No program may access an element that another one writes.
    """
    input_leaves, output_leaves, state_leaves = map(jax.tree.leaves, (inputs, output_types, state))
    input_count, output_count = len(input_leaves), len(output_leaves)
    structure = jax.tree.structure((inputs, output_types, state))

    def run_compiled() -> list[Array]:
        state_refs = [jax.new_ref(array) for array in state_leaves]

        def body(*refs: Ref) -> None:
            kernel(
                Program(jax.lax.axis_index("program"), False),
                *jax.tree.unflatten(structure, [*refs, *state_refs]),
            )

        # Every element is read and written by one thread, so no barrier is needed.
        options = plgpu.CompilerParams(unsafe_no_auto_barriers=True, approx_math=True)
        outputs = plgpu.kernel(
            functools.wraps(getattr(kernel, "func", kernel))(body),
            out_type=output_leaves,
            grid=(program_count,),
            grid_names=("program",),
            compiler_params=options,
        )(*input_leaves)
        return [*outputs, *map(jax.ref.freeze, state_refs)]

    def run_interpreted() -> list[Array]:
        def body(*refs: Ref) -> None:
            # The state appears twice: among the inputs, and as the outputs that alias them.
            used_refs = refs[:input_count] + refs[input_count + len(state_leaves) :]
            kernel(Program(pl.program_id(0), True), *jax.tree.unflatten(structure, used_refs))

        results = pl.pallas_call(
            body,
            out_shape=[jax.ShapeDtypeStruct(x.shape, x.dtype) for x in output_leaves + state_leaves],
            grid=(program_count,),
            input_output_aliases={input_count + n: output_count + n for n in range(len(state_leaves))},
            interpret=True,
        )(*input_leaves, *state_leaves)
        return list(results)

    results = jax.lax.platform_dependent(cpu=run_interpreted, cuda=run_compiled)
    return jax.tree.unflatten(jax.tree.structure((output_types, state)), results)
