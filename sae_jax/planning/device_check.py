"""Compares the model's and the train step's results on this hardware with a CPU's, and measures their speed.

Weights and activations are random, in real layouts, so nothing is downloaded.
"""

import dataclasses
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import PartitionSpec as P
from jaxtyping import Float
from transformers import LlamaConfig

from sae_jax.config.loading import require_resolved
from sae_jax.config.schema import ShardedConfig
from sae_jax.config.targets import get_chip
from sae_jax.data.rows import RowBatch
from sae_jax.models.architecture import read_architecture
from sae_jax.models.hooks import Site
from sae_jax.models.layout import build_layout
from sae_jax.planning.costs import count_matmul_flops
from sae_jax.probing.activations import Reader, get_chunk_row_count, read_activations
from sae_jax.runtime import hosts
from sae_jax.runtime.sharding import ALL, shard_arrays
from sae_jax.training.dispatch import trace_step
from sae_jax.training.job import TrainingJob
from sae_jax.training.synthetic import SyntheticRun, make_synthetic_job

TOLERANCES = {"float32": 1e-3, "bfloat16": 3e-2}
CONTEXT = 128
SMALL_SIZE, FULL_SIZE = (256, 2048, 16, 256), (2048, 32_768, 64, 4096)
"""Width, latents, k and batch. The full size is that of the llm-jp-3-1.8b study."""
STEP_COUNT = 8
TIMED_SECONDS = 2


def check_device(config: ShardedConfig) -> dict[str, Any]:
    """Return the content of results.json. `model.dtype` must be resolved."""
    keys = {"mesh.data": config.mesh.data, "mesh.model": config.mesh.model, "seed": config.seed}
    size = SMALL_SIZE if jax.default_backend() == "cpu" else FULL_SIZE
    timed_job = make_synthetic_job(*size, {**keys, "model.dtype": config.model.dtype})
    checks = [*_check_numerics(keys), _check_determinism(timed_job)]
    return {
        "device": jax.devices()[0].device_kind,
        "devices": timed_job.mesh.size,
        "passed": all(check["passed"] for check in checks),
        "checks": checks,
        "speed": [_time_model(timed_job), _time_step(timed_job)],
    }


def _check_numerics(keys: dict[str, Any]) -> list[dict[str, Any]]:
    """The reference is one CPU device in float32, with the CPU's kernels."""
    reference = make_synthetic_job(*SMALL_SIZE, {"seed": keys["seed"], "model.dtype": "float32"})
    reference = dataclasses.replace(
        reference.replace_chip(None), devices=jax.local_devices(backend="cpu")[:1]
    )
    expected, checks = _compute_outputs(reference), []
    for dtype, tolerance in TOLERANCES.items():
        for name, values in _compute_outputs(
            make_synthetic_job(*SMALL_SIZE, {**keys, "model.dtype": dtype})
        ).items():
            checks.append(
                _make_check(name, dtype, _compute_relative_error(values, expected[name]), tolerance)
            )
    return checks


def _check_determinism(job: TrainingJob) -> dict[str, Any]:
    """Run the same steps twice, the second time in two groups, as a resumed run would."""
    states = []
    for group_sizes in ((STEP_COUNT,), (1, STEP_COUNT - 1)):
        training = SyntheticRun.start(job)
        for group_size in group_sizes:
            training.advance(group_size)
        states.append(jax.tree.leaves(training.state))
    differences = [(first != second).mean() for first, second in zip(*states, strict=True)]
    return _make_check(
        "two runs of the train step", require_resolved(job.config.model.dtype), float(np.max(differences)), 0
    )


def _make_check(name: str, dtype: str, error: float, tolerance: float) -> dict[str, Any]:
    finite_error = error if np.isfinite(error) else None
    return {
        "name": name,
        "dtype": dtype,
        "error": finite_error,
        "tolerance": tolerance,
        "passed": error <= tolerance,
    }


def _compute_outputs(job: TrainingJob) -> dict[str, Float[np.ndarray, "rows width"]]:
    reader, rows = _build_random_model(job, job.mesh.size)
    training = SyntheticRun.start(job)
    training.advance(1)
    # After one step, the optimiser's moments are proportional to the squared gradient.
    gradient = np.sqrt(hosts.fetch_arrays(training.state.moments.decoder))
    return {
        "model activations": hosts.fetch_arrays(read_activations(reader, rows, job.mesh).values)[0, 0],
        "size of the SAE's gradient": gradient,
        "training FVU": np.asarray(training.advance(STEP_COUNT).fvu)[None],
    }


def _compute_relative_error(
    actual: Float[np.ndarray, "rows width"], expected: Float[np.ndarray, "rows width"]
) -> float:
    """Return the upper quartile of the row errors, since a near tie in the top k changes whole rows."""
    return float(
        np.quantile(np.linalg.norm(actual - expected, axis=1), 0.75) / np.linalg.norm(expected, axis=1).mean()
    )


def _build_random_model(job: TrainingJob, row_count: int, depth: int = 2) -> tuple[Reader, RowBatch]:
    sizes = {
        "hidden_size": job.width,
        "intermediate_size": job.width * 7 // 2,
        "num_attention_heads": job.width // 128,
    }
    architecture = read_architecture(LlamaConfig(**sizes, num_hidden_layers=depth, vocab_size=1024))
    rng = np.random.default_rng(job.config.seed)

    def sample_weights(weight_spec: Any) -> np.ndarray:
        standard_deviation = 1 if "norm" in weight_spec.name else weight_spec.shape[-1] ** -0.5
        return (standard_deviation * rng.standard_normal(weight_spec.shape, np.float32)).astype(
            weight_spec.dtype
        )

    decoder = jax.tree.map(
        sample_weights, build_layout(architecture, require_resolved(job.config.model.dtype), depth)
    )
    tokens = rng.integers(architecture.vocabulary, size=(row_count, CONTEXT), dtype=np.int32)
    return Reader(shard_arrays(decoder, P(), job.mesh), (Site(depth - 1),)), shard_arrays(
        RowBatch(tokens, tokens >= 0), P(ALL), job.mesh
    )


def _time_model(job: TrainingJob) -> dict[str, Any]:
    row_count = get_chunk_row_count(CONTEXT, 10**9, job.mesh)
    reader, rows = _build_random_model(job, row_count)
    flops = count_matmul_flops(read_activations.trace(reader, rows, job.mesh).jaxpr.jaxpr)
    name = f"2 Llama blocks of width {job.width}"
    return _measure_speed(
        name,
        lambda: jax.block_until_ready(read_activations(reader, rows, job.mesh)),
        row_count * CONTEXT,
        flops,
    )


def _time_step(job: TrainingJob) -> dict[str, Any]:
    training, (spec,), step_count = SyntheticRun.start(job), job.sae_specs, job.steps_per_group
    flops = step_count * count_matmul_flops(trace_step(job, spec).jaxpr.jaxpr)
    name = f"train step, {job.width} to {spec.latent_count:,}, k = {spec.k}, batch {job.schedule.batch_size}"
    return _measure_speed(
        name, lambda: training.advance(step_count), step_count * job.schedule.batch_size, flops
    )


def _measure_speed(
    name: str, call: Callable[[], object], token_count: int, flops_per_device: float
) -> dict[str, Any]:
    def time_calls(call_count: int) -> float:
        started = time.perf_counter()
        for _ in range(call_count):
            call()
        return (time.perf_counter() - started) / call_count

    call()
    seconds = time_calls(*hosts.all_reduce_max(int(np.clip(TIMED_SECONDS / time_calls(1), 1, 50))))
    chip = get_chip(jax.devices()[0].device_kind)
    return {
        "name": name,
        "tokens_per_second": token_count / seconds,
        "flops_per_device": flops_per_device / seconds,
        "share_of_peak": chip and flops_per_device / seconds / chip.flops,
        "null_reasons": {} if chip else {"share_of_peak": "this device's peak is not on record"},
    }
