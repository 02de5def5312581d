"""JumpReLU (Rajamanoharan et al. 2024): each latent learns a threshold, through a straight-through estimator.

Ours has no sparsity coefficient to tune. A batch threshold, added to every latent's, holds L0 at k. Each
activation is penalised by its square, which is the squared error that an activation of that size removes.
"""

import jax
import jax.numpy as jnp

from sae_jax.sae.types.batch_topk import BatchTopK
from sae_jax.sae.types.topk import Candidates, Selection

WINDOW_FRACTION = 0.2
"""The estimator's width, as a fraction of the batch threshold."""


class JumpRelu(BatchTopK):
    learns_thresholds = True

    def select_active(self, candidates: Candidates) -> Selection:
        assert candidates.thresholds is not None
        scores, constant_thresholds, batch_threshold = (
            candidates.scores,
            jax.lax.stop_gradient(candidates.thresholds),
            self.compute_batch_threshold(candidates),
        )
        is_in_window = (scores > 0) & (
            jnp.abs(scores - batch_threshold) < WINDOW_FRACTION * batch_threshold / 2
        )
        slope = is_in_window / jnp.maximum(WINDOW_FRACTION * batch_threshold, 1e-6)
        gate = (scores > batch_threshold) - slope * (candidates.thresholds - constant_thresholds)
        return Selection(
            gate * jax.nn.relu(scores + constant_thresholds),
            (scores > batch_threshold) | is_in_window,
            batch_threshold,
            batch_threshold**2 * gate.sum(),
        )
