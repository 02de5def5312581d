"""Training on random activations, to time and check a step with no model and no data."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from sae_jax.config.loading import build_config
from sae_jax.config.schema import TrainConfig
from sae_jax.runtime.hardware import get_fastest_dtype
from sae_jax.runtime.sharding import shard_arrays
from sae_jax.training.dispatch import GroupResult, dispatch_steps
from sae_jax.training.job import TrainingJob, apply_training_defaults
from sae_jax.training.loop import create_initial_state
from sae_jax.training.shuffle import BUFFER_SPECS, ShuffleBuffer
from sae_jax.training.step import StepMetrics, TrainState


def make_synthetic_job(
    width: int, latent_count: int, k: int, batch_size: int, overrides: Mapping[str, Any] | None = None
) -> TrainingJob:
    """A long run with the default recipe, on two batches' worth of activations."""
    context = 128
    keys = {
        "sae.layers": (0,),
        "sae.width": latent_count,
        "sae.k": k,
        "data.context": context,
        "model.dtype": get_fastest_dtype(),
    }
    keys |= {
        "train.batch": batch_size,
        "train.tokens": 2 * batch_size,
        "train.passes": 500,
        **(overrides or {}),
    }
    return TrainingJob(
        apply_training_defaults(build_config(TrainConfig, keys), width),
        width,
        row_count=-(-2 * batch_size // context),
    )


@dataclasses.dataclass
class SyntheticRun:
    job: TrainingJob
    buffer: ShuffleBuffer
    state: TrainState
    step: int = 0

    @classmethod
    def start(cls, job: TrainingJob) -> Self:
        """Generate activations that depend on the token index alone, so every mesh gets the same data."""
        shapes = job.get_buffer_shapes()
        values = np.random.default_rng(job.config.seed).standard_normal(shapes.values.shape, np.float32)
        buffer = shard_arrays((values, np.ones(shapes.is_usable.shape, bool)), tuple(BUFFER_SPECS), job.mesh)
        return cls(
            job, ShuffleBuffer(*buffer), create_initial_state(job, ShuffleBuffer(*buffer), job.sae_specs[0])
        )

    def dispatch(self, step_count: int) -> GroupResult:
        """Dispatch one group of the steps that `train` runs, without waiting for the devices."""
        steps = range(self.step, self.step + step_count)
        (result,) = dispatch_steps(self.job, states := [self.state], self.buffer, steps)
        self.state, self.step = states[0], steps.stop
        return result

    def advance(self, step_count: int) -> StepMetrics:
        """Run one group of steps, and return its metrics."""
        return self.dispatch(step_count).get_metrics(step_count)
