"""Hardware-dependent settings: the precision of products, and the compilation cache's directory."""

import json
import zlib
from collections.abc import Callable

import jax
import jax.numpy as jnp
import platformdirs
from jaxtyping import Array, Float
from numpy._core._multiarray_umath import __cpu_features__

DETERMINISTIC_OPTIONS = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
"""`compiler_options` for training and evaluation. Autotuning picks kernels, and so roundings, by timing."""


def get_compute_capability() -> float:
    """Return the first local device's compute capability, or 0 if it is not an NVIDIA GPU."""
    device = jax.local_devices()[0]
    return float(device.compute_capability) if "cuda" in device.client.platform_version else 0.0


def get_fastest_dtype() -> str:
    """Return bfloat16 if the hardware multiplies it natively, else float32, which beats its emulation."""
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        is_native = __cpu_features__.get("AVX512BF16", False)
    else:
        is_native = device.platform == "tpu" or not 0 < get_compute_capability() < 8
    return "bfloat16" if is_native else "float32"


def compute_einsum(
    subscripts: str, a: Float[Array, "..."], b: Float[Array, "..."], dtype: jax.typing.DTypeLike
) -> Float[Array, "..."]:
    """An einsum with operands in `dtype`, summed in float32."""
    # Accelerators round float32 operands to fewer bits unless told not to.
    precision = "highest" if jnp.dtype(dtype) == jnp.float32 else None
    return jnp.einsum(
        subscripts, a.astype(dtype), b.astype(dtype), precision=precision, preferred_element_type=jnp.float32
    )


def prevent_fusion(
    compute: Callable[[], Float[Array, "..."]], operand: Float[Array, "..."]
) -> Float[Array, "..."]:
    """Return `compute()`, isolated from XLA's fusion by a branch that only a NaN in `operand` skips.

    On a CPU, XLA fuses a reduction and its neighbours into one library call, which can take twice as long,
    even across `optimization_barrier`. Other platforms get no branch: a GPU would wait for the host.
    """

    def compute_in_branch() -> Float[Array, "..."]:
        shape = jax.eval_shape(compute).shape
        return jax.lax.cond(
            jnp.isnan(operand[(0,) * operand.ndim]), lambda: jnp.full(shape, jnp.nan, operand.dtype), compute
        )

    return jax.lax.platform_dependent(cpu=compute_in_branch, default=compute)


def compute_row_products(
    a: Float[Array, "rows width"], b: Float[Array, "rows width"]
) -> Float[Array, "rows 1"]:
    return prevent_fusion(lambda: (a * b).sum(1, keepdims=True), b)


def keep_compiled_programs() -> None:
    """Enable JAX's persistent compilation cache, in the user's cache directory unless one is configured."""
    if jax.config.jax_compilation_cache_dir is None:
        # A program compiled for one CPU can crash another, and clusters share home directories.
        features = zlib.crc32(json.dumps(__cpu_features__, sort_keys=True).encode())
        directory = platformdirs.user_cache_path("sae-jax") / f"compiled-{features:08x}"
        jax.config.update("jax_compilation_cache_dir", str(directory))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
