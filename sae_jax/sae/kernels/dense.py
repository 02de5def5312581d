"""For a TPU, which gathers slowly and multiplies fast: dense products throughout."""

import jax.numpy as jnp

from sae_jax.runtime.hardware import compute_einsum
from sae_jax.sae.kernels.base import (
    Codes,
    EntryMask,
    Indices,
    Kernels,
    LatentRows,
    Scores,
    TokenVectors,
    Values,
)


class Dense(Kernels):
    def decode_sparse(self, codes: Codes, rows: LatentRows) -> TokenVectors:
        return compute_einsum("tm,md->td", self.densify_codes(codes, len(rows)), rows, self.dtype)

    def compute_sampled_dot(
        self, x: TokenVectors, indices: Indices, mask: EntryMask, rows: LatentRows
    ) -> Values:
        return self.gather_values(compute_einsum("td,md->tm", x, rows, self.dtype), indices)

    def gather_values(self, scores: Scores, indices: Indices) -> Values:
        return jnp.take_along_axis(scores, indices, axis=1)
