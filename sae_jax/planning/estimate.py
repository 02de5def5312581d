"""Compiles a run for virtual devices, and adds up what it needs.

JAX fixes its number of devices when it starts, so this runs as a process of its own.
"""

import os
import pickle
import subprocess
import sys
from typing import Any

from sae_jax.config.loading import require_resolved
from sae_jax.config.schema import PlanConfig
from sae_jax.config.targets import Chip, parse_target
from sae_jax.errors import UserError
from sae_jax.models.architecture import Architecture
from sae_jax.planning.costs import (
    count_matmul_flops,
    count_resident_bytes,
    count_temporary_bytes,
    list_collectives,
)
from sae_jax.planning.programs import trace_phases
from sae_jax.runtime.hardware import keep_compiled_programs
from sae_jax.training.job import TrainingJob


def estimate_run(
    config: PlanConfig, architecture: Architecture | None, width: int, is_model_sharded: bool
) -> dict[str, Any]:
    device_count = parse_target(config.target).devices
    environment = {
        **os.environ,
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": str(device_count),
        "XLA_FLAGS": "",
    }
    request = pickle.dumps((config, architecture, width, is_model_sharded))
    process = subprocess.run(
        [sys.executable, "-m", __name__], input=request, stdout=subprocess.PIPE, env=environment, check=True
    )
    response = pickle.loads(process.stdout)
    if isinstance(response, UserError):
        raise response
    return response


def _compute_estimate(
    config: PlanConfig, architecture: Architecture | None, width: int, is_model_sharded: bool
) -> dict[str, Any]:
    chip = parse_target(config.target).chip
    row_count = -(-require_resolved(config.train.tokens) // require_resolved(config.data.context))
    job = TrainingJob(config, width, row_count).replace_chip(chip)
    planned_phases = trace_phases(job, architecture, is_model_sharded)
    if config.eval.tokens == 0:
        del planned_phases["evaluation"]
    compiled = {
        name: traced.lower().compile()
        for phase in planned_phases.values()
        for name, traced in phase.programs.items()
    }
    memory = {
        name: {
            **{part: count_resident_bytes(shapes) for part, shapes in phase.resident_arrays.items()},
            "working memory": max(count_temporary_bytes(compiled[program]) for program in phase.programs),
        }
        for name, phase in planned_phases.items()
    }
    state_bytes = memory["training"]["SAEs and optimiser"]
    if chip is None:
        memory["training"]["checkpoint being written"] = state_bytes
    required_bytes = max(sum(parts.values()) for parts in memory.values())
    available_bytes = chip.usable_memory if chip else os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")

    sae_count, training = len(job.sae_specs), planned_phases["training"]
    program_collectives = {
        name: list_collectives(program, job.mesh.size) for name, program in compiled.items()
    }
    traffic = sae_count * sum(collective.sent for collective in program_collectives["step"])
    step_flops, read_flops = (
        count_matmul_flops(training.programs[name].jaxpr.jaxpr) for name in ("step", "read")
    )
    weight_bytes = memory["training"]["model"] * (job.mesh.size if is_model_sharded else 1)
    # A step reads and writes its state and its gradients; a forward pass reads each weight once.
    step_seconds = _estimate_roofline_seconds(chip, sae_count * step_flops, 3 * state_bytes, traffic)
    read_seconds = _estimate_roofline_seconds(
        chip, read_flops, weight_bytes, weight_bytes - memory["training"]["model"]
    )
    chunk_count = job.schedule.block_count * job.get_buffer_shapes().is_usable.shape[0]
    return {
        "target": config.target,
        "devices": job.mesh.size,
        "mesh": dict(job.mesh.shape),
        "model_sharded": is_model_sharded,
        "bytes_per_device": required_bytes,
        "bytes_available": available_bytes,
        "fits": required_bytes <= available_bytes,
        "memory": memory,
        "traffic_bytes_per_step": int(traffic),
        "collectives": {
            name: [collective._asdict() for collective in collectives]
            for name, collectives in program_collectives.items()
        },
        "flops_per_step": sae_count * step_flops,
        "steps": job.schedule.step_count,
        "estimated_step_seconds": step_seconds if chip else None,
        "estimated_training_seconds": job.schedule.step_count * step_seconds + chunk_count * read_seconds
        if chip
        else None,
        "null_reasons": {}
        if chip
        else dict.fromkeys(
            ("estimated_step_seconds", "estimated_training_seconds"), "a CPU has no published peak"
        ),
    }


def _estimate_roofline_seconds(
    chip: Chip | None, flops: float, memory_bytes: float, sent_bytes: float
) -> float:
    return (
        max(flops / chip.flops, memory_bytes / chip.memory_bandwidth) + sent_bytes / chip.link_bandwidth
        if chip
        else 0.0
    )


if __name__ == "__main__":
    keep_compiled_programs()
    try:
        pickle.dump(_compute_estimate(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
    except UserError as error:
        pickle.dump(error, sys.stdout.buffer)
