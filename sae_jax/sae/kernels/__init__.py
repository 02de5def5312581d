"""Top-k and the three sparse products, in the form that suits each kind of hardware."""

import logging
import pkgutil

import jax

from sae_jax.errors import UserError
from sae_jax.sae.kernels.base import (
    Codes,
    EntryMask,
    FusedUpdate,
    Kernels,
    LatentRows,
    PerLatent,
    ProductRows,
    SparseGradient,
    TokenVectors,
    Values,
)
from sae_jax.sae.kernels.paired import MIN_WEIGHT_COUNT

__all__ = [
    "Codes",
    "EntryMask",
    "FusedUpdate",
    "Kernels",
    "LatentRows",
    "PerLatent",
    "ProductRows",
    "SparseGradient",
    "TokenVectors",
    "Values",
    "choose_training_kernels",
    "create_kernels",
    "get_default_kernels",
]

PLAIN_DEFAULTS = {"cpu": "loops", "gpu": "gathers", "tpu": "dense"}
"""Exact in float32."""
FUSED_WIDTHS = range(128, 4096 + 1, 128)
"""A row is split evenly over a program's 128 threads, and must fit their registers."""
FUSED_COMPUTE_CAPABILITY = 9.0


def create_kernels(name: str, dtype: str = "float32") -> Kernels:
    """Each `KernelsName` is a module with a class of that name. Pallas is imported only when it is used."""
    kernels_class = pkgutil.resolve_name(f"{__name__}.{name}:{name.title().replace('_', '')}")
    return kernels_class("bfloat16" if name == "fused_gpu" else dtype)


def get_default_kernels(dtype: str = "float32", platform: str | None = None) -> Kernels:
    return create_kernels(PLAIN_DEFAULTS.get(platform or jax.default_backend(), "gathers"), dtype)


def choose_training_kernels(
    name: str | None,
    *,
    dtype: str,
    platform: str,
    compute_capability: float,
    device_count: int,
    shape: tuple[int, int],
    has_batch_threshold: bool,
) -> Kernels:
    """Resolve `train.kernels` for an SAE whose decoder has `shape`."""
    latent_count, width = shape
    # A CPU interprets the kernels of any platform.
    if name == "pallas_tpu" and platform not in ("cpu", "tpu"):
        raise UserError(f"train.kernels={name} needs a TPU; leave it unset on this {platform.upper()}")
    if name == "fused_gpu" and platform != "cpu" and compute_capability < FUSED_COMPUTE_CAPABILITY:
        raise UserError(
            f"train.kernels={name} needs an NVIDIA GPU of compute capability {FUSED_COMPUTE_CAPABILITY} or "
            f"above; leave it unset on this {platform.upper()}"
        )
    if name == "fused_gpu" and width not in FUSED_WIDTHS:
        logging.getLogger(__name__).warning(
            "train.kernels=fused_gpu needs an activation width that is a multiple of %d, up to %d; "
            "width %d uses train.kernels=gathers.",
            FUSED_WIDTHS.step,
            FUSED_WIDTHS[-1],
            width,
        )
        name = "gathers"
    if name:
        return create_kernels(name, dtype)
    # Paired products are untested with thresholds, and would make the result depend on the mesh.
    is_one_float32_cpu = (platform, dtype, device_count) == ("cpu", "float32", 1)
    if is_one_float32_cpu and not has_batch_threshold and latent_count * width >= MIN_WEIGHT_COUNT:
        return create_kernels("paired")
    return get_default_kernels(dtype, platform)
