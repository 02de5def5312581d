"""Dispatches groups of train steps, and lets the host run ahead of the devices."""

import collections
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jax.sharding import PartitionSpec as P
from jax.stages import Traced
from jaxtyping import Array, Bool, Float

from sae_jax.runtime.sharding import shard_arrays, with_shardings
from sae_jax.training.job import SaeSpec, TrainingJob
from sae_jax.training.shuffle import ShuffleBuffer
from sae_jax.training.step import (
    CARRY_SPECS,
    StepCarry,
    StepMetrics,
    TrainState,
    check_finite,
    make_carry,
    train_steps,
)


class GroupResult(NamedTuple):
    metrics: Float[Array, "steps 3"]
    all_finite: Bool[Array, ""]

    def get_metrics(self, step_count: int) -> StepMetrics:
        """Wait for the devices, and return the metrics of the first `step_count` steps."""
        return StepMetrics(*np.asarray(self.metrics)[:step_count].T)


class PendingWork:
    """A bounded queue of callbacks, each of which waits for the result of one dispatch."""

    def __init__(self, max_length: int) -> None:
        self._max_length = max_length
        self._callbacks: collections.deque[Callable[[], object]] = collections.deque()

    def add(self, wait: Callable[[], object]) -> None:
        self._callbacks.append(wait)
        if len(self._callbacks) > self._max_length:
            self._callbacks.popleft()()

    def wait_for_all(self) -> None:
        while self._callbacks:
            self._callbacks.popleft()()


def dispatch_steps(
    job: TrainingJob, states: list[TrainState], buffer: ShuffleBuffer, steps: range
) -> list[GroupResult]:
    """Enqueue at most `job.steps_per_group` steps of every SAE.

    Each element of `states` is donated and replaced in turn, so that only one copy of it is ever held.
    """
    token_indices, results = shard_arrays(job.get_token_indices(steps), P(), job.mesh), []
    for index, sae_spec in enumerate(job.sae_specs):
        settings = job.get_step_settings(sae_spec)
        site_indices, schedule = shard_arrays(
            (job.get_site_indices(sae_spec), job.get_learning_rate_schedule(sae_spec)), P(), job.mesh
        )
        carry = make_carry(states[index], job.steps_per_group, settings)
        for step_count in _split_into_calls(job, len(steps)):
            states[index], carry = train_steps(
                states[index], carry, buffer, site_indices, token_indices, step_count, schedule, settings
            )
        results.append(
            GroupResult(carry.metrics, check_finite(states[index].parameters, carry.metrics, job.mesh))
        )
    return results


def get_step_shapes(job: TrainingJob, sae_spec: SaeSpec) -> tuple[TrainState, StepCarry]:
    state = job.get_state_shapes()[job.sae_specs.index(sae_spec)]
    carry = make_carry.eval_shape(state, job.steps_per_group, job.get_step_settings(sae_spec))
    return state, with_shardings(carry, CARRY_SPECS, job.mesh)


def trace_step(job: TrainingJob, sae_spec: SaeSpec) -> Traced:
    """Trace the program that `dispatch_steps` calls, from shapes alone."""
    (step_count,) = _split_into_calls(job, 1)
    arguments = (
        job.get_buffer_shapes(),
        job.get_site_indices(sae_spec),
        job.get_token_indices(range(1)),
        step_count,
        job.get_learning_rate_schedule(sae_spec),
    )
    return train_steps.trace(*get_step_shapes(job, sae_spec), *arguments, job.get_step_settings(sae_spec))


def _split_into_calls(job: TrainingJob, step_count: int) -> list[int | None]:
    """Return the `step_count` argument of each call of `train_steps`.

    A GPU waits for the host at every iteration of a loop, so it gets one call per step. Elsewhere the steps
    share a call, since each call allocates its temporary memory anew.
    """
    return [None] * step_count if job.platform == "gpu" else [step_count]
