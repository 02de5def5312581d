"""The learning rate over a run."""

from typing import NamedTuple

import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

WARM_UP_FRACTION, DECAY_FRACTION = 0.02, 0.5
"""Of the run's steps."""
_decay_schedule = optax.linear_schedule(1 / DECAY_FRACTION, 0.0, transition_steps=1)
"""A function of the fraction of the run that is complete, since optax needs a static `transition_steps`."""


class LearningRateSchedule(NamedTuple):
    """Passed as data, so that runs of any length and rate share one compiled step."""

    step_count: int
    learning_rate: float
    dead_after: int

    def compute_learning_rate(self, step: Int[Array, ""]) -> Float[Array, ""]:
        # optax computes a rising ramp as 1 - (1 - x), which differs from x by up to 3e-8. A run that an
        # earlier release stopped in its warm-up would then not resume to the same bits.
        warm_up = (step + 1) / (WARM_UP_FRACTION * self.step_count)
        return self.learning_rate * jnp.minimum(
            jnp.minimum(warm_up, _decay_schedule(step / self.step_count)), 1
        )
