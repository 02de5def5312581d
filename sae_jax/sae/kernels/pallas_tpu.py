"""For a TPU: no sort of the scores, and products with one-hot rows in place of gathers and scatters."""

import math

import jax
import jax.numpy as jnp
from jax.experimental.pallas import tpu
from jaxtyping import Array, Float

from sae_jax.runtime.hardware import compute_einsum
from sae_jax.sae.kernels.base import Codes, Indices, Scores, Values
from sae_jax.sae.kernels.dense import Dense
from sae_jax.sae.kernels.extraction import extract_largest

LANES, SUBLANES = 128, 8
"""The shape of a vector register."""


class PallasTpu(Dense):
    def select_largest(self, scores: Scores, k: int) -> Codes:
        return extract_largest(scores, k, SUBLANES, tpu.CompilerParams(dimension_semantics=("parallel",)))

    def gather_groups(
        self, grouped: Float[Array, "tokens groups size"], groups: Indices
    ) -> Float[Array, "tokens k size"]:
        # Zero times infinity is NaN, and the passes of a float32 product need room below their operands.
        finite = jnp.maximum(grouped, -1e30)
        return compute_einsum("tkg,tgs->tks", jax.nn.one_hot(groups, grouped.shape[1]), finite, jnp.float32)

    def densify_codes(self, codes: Codes, latent_count: int) -> Scores:
        size = math.gcd(latent_count, LANES)
        groups, offsets = jnp.divmod(codes.indices, size)
        one_hot_values = codes.values[:, :, None] * jax.nn.one_hot(offsets, size)
        grouped = compute_einsum(
            "tkg,tks->tgs", jax.nn.one_hot(groups, latent_count // size), one_hot_values, self.dtype
        )
        return grouped.reshape(-1, latent_count)

    def gather_values(self, scores: Scores, indices: Indices) -> Values:
        size = math.gcd(scores.shape[1], LANES)
        groups, offsets = jnp.divmod(indices, size)
        group_scores = self.gather_groups(scores.reshape(len(scores), -1, size), groups)
        return (group_scores * jax.nn.one_hot(offsets, size)).sum(-1)
