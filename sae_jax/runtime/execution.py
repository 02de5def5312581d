"""Batch, tile and queue sizes, derived from the platform and the memory of one device.

These sizes change speed and memory use. They never change which tokens are read, their order, a random
number, or a stored file, so the shuffle buffer (`train.shuffle`), which decides the order, is not among them.
"""

import dataclasses
import functools
import math

import jax

from sae_jax.config.targets import GB, GIB, Chip

REFERENCE_MEMORY_BYTES = 12 * GB
"""The usable memory for which the base sizes in `build_execution_config` are chosen: a 16 GB device's."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExecutionConfig:
    """All counts are per device."""

    chunk_token_count: int
    """Tokens per forward pass when training, harvesting or evaluating."""
    max_score_count: int | None
    """Elements of the [tokens, latents] scores that evaluation holds at once. None: the kernels tile them."""
    vocabulary_tile_size: int
    """Logits per token that a sweep of edits holds at once."""
    generation_row_count: int
    """The maximum rows per batch of generation, for the shortest prompts."""
    kv_cache_bytes: int
    """The maximum size of a batch's KV cache."""
    sampling_token_count: int
    """Tokens per batch at a temperature above 0. It depends on the platform alone, because a batch's shape
    changes rounding, and rounding can change a sampled token."""
    prompt_chunk_token_count: int
    """The maximum tokens per chunk of prompts in a patching sweep."""
    patch_batch_token_count: int
    """The maximum tokens per batch of patches that is mapped over one such chunk."""
    steps_per_group: int
    """Train steps that are dispatched together, and whose metrics are read together."""
    max_pending_count: int
    """Chunks of rows and groups of steps by which the host may run ahead of the devices."""


CPU_EXECUTION_CONFIG = ExecutionConfig(
    chunk_token_count=1024,
    max_score_count=None,
    vocabulary_tile_size=4096,
    generation_row_count=256,
    kv_cache_bytes=2 * GIB,
    sampling_token_count=1024,
    prompt_chunk_token_count=1280,
    patch_batch_token_count=128,
    steps_per_group=8,
    max_pending_count=0,
)
"""A CPU's sizes follow from its caches, not its memory, and the host shares its cores."""


def build_execution_config(platform: str, memory_bytes: int) -> ExecutionConfig:
    """Return the sizes for a device of `platform` on which JAX may allocate `memory_bytes`."""
    if platform == "cpu":
        return CPU_EXECUTION_CONFIG
    # A power of two, so that devices of one kind agree although their reported limits differ slightly.
    scale = 2 ** math.floor(math.log2(memory_bytes / REFERENCE_MEMORY_BYTES))
    return ExecutionConfig(
        # Not scaled up: at 4,096 tokens a pass is bound by arithmetic, not by reading the weights.
        chunk_token_count=int(4096 * min(scale, 1)),
        max_score_count=int(2**27 * scale),
        vocabulary_tile_size=int(2**16 * scale),
        generation_row_count=int(1024 * scale),
        kv_cache_bytes=int(2 * GIB * scale),
        sampling_token_count=8192,
        prompt_chunk_token_count=int(8192 * min(scale, 1)),
        patch_batch_token_count=int(32_768 * scale),
        steps_per_group=32,
        max_pending_count=4,
    )


def build_target_execution_config(chip: Chip | None) -> ExecutionConfig:
    """Return the sizes for a `chip` that need not be present. None is a CPU."""
    return build_execution_config(chip.platform, chip.usable_memory) if chip else CPU_EXECUTION_CONFIG


@functools.cache
def get_execution_config() -> ExecutionConfig:
    """Return the sizes for this process's devices."""
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        return CPU_EXECUTION_CONFIG
    return build_execution_config(device.platform, device.memory_stats()["bytes_limit"])
