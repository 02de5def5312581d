"""A sparse autoencoder in the model's own space: TopK (Gao et al. 2024), or with a threshold per latent."""

from typing import Literal, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Bool, Float

from sae_jax.runtime.hardware import compute_einsum
from sae_jax.runtime.sharding import MODEL, all_reduce_sum
from sae_jax.sae.kernels import Codes, Kernels, LatentRows, TokenVectors

PerToken = Float[Array, "tokens 1"]
INITIAL_CAPACITY = 128


class Autoencoder(struct.PyTreeNode):
    """z = activation(encoder (x - decoder_bias) + encoder_bias), and x̂ = z decoder + decoder_bias."""

    encoder: LatentRows
    encoder_bias: Float[Array, " latents"]
    decoder: LatentRows
    decoder_bias: Float[Array, " width"]
    k: int = struct.field(pytree_node=False)
    """The maximum number of latents per token. With a threshold, only a capacity: see `find_overflows`."""
    threshold: Float[Array, " latents"] | None = None
    """JumpReLU keeps what is strictly above it. ReLU's is 0."""
    centres: bool = struct.field(pytree_node=False, default=False)
    """Whether each token's mean over the width is subtracted from the input."""
    rescales: Literal["unit_norm", "unit_rms", "unit_deviation"] | None = struct.field(
        pytree_node=False, default=None
    )

    def compute_shift_and_scale(self, x: TokenVectors) -> tuple[PerToken, PerToken]:
        """Return (shift, scale): the input is (x - shift) / scale, and the output is mapped back."""
        shift = x.mean(1, keepdims=True) if self.centres else jnp.zeros((len(x), 1))
        if self.rescales is None:
            return shift, jnp.ones_like(shift)
        norm = jnp.linalg.norm(x - shift, axis=1, keepdims=True)
        if self.rescales == "unit_deviation":
            return shift, norm / (x.shape[1] - 1) ** 0.5 + 1e-5
        return shift, jnp.where(norm > 0, norm / (x.shape[1] ** 0.5 if self.rescales == "unit_rms" else 1), 1)

    def encode(self, x: TokenVectors, kernels: Kernels, axis: str | None = None) -> Codes:
        if self.threshold is None:
            return select_top_k(
                kernels, self.k, self._normalise_input(x), self.encoder, self.encoder_bias, axis
            )
        capacity = min(self.k, len(self.encoder))
        return kernels.select_latents(
            self._normalise_input(x),
            self.encoder,
            self.encoder_bias,
            capacity,
            jnp.maximum(self.threshold, 0),
        )

    def decode(
        self, codes: Codes, x: TokenVectors, kernels: Kernels, axis: str | None = None
    ) -> TokenVectors:
        """Decode `codes`. `x` is the encoded input, which gives the shift and scale."""
        shift, scale = self.compute_shift_and_scale(x)
        return (decode_shards(kernels, codes, self.decoder, axis) + self.decoder_bias[None]) * scale + shift

    def find_overflows(self, codes: Codes) -> Bool[Array, " tokens"]:
        """Return the tokens whose active latents may exceed the capacity `k`. See `double_capacity`."""
        return (codes.values[:, -1] > 0) & (self.threshold is not None and self.k < len(self.encoder))

    def double_capacity(self) -> Self:
        return self.replace(k=2 * self.k)

    def compute_scores(self, x: TokenVectors) -> Float[Array, "tokens latents"]:
        """Return the pre-activations."""
        return (
            compute_einsum("td,md->tm", self._normalise_input(x), self.encoder, jnp.float32)
            + self.encoder_bias[None]
        )

    def encode_dense(self, x: TokenVectors) -> Float[Array, "tokens latents"]:
        """Return dense codes, which have no capacity limit. Meant for a few tokens."""
        if self.threshold is None:
            return self.encode(x, Kernels()).dense(len(self.encoder))
        return jnp.where((scores := self.compute_scores(x)) > jnp.maximum(self.threshold, 0)[None], scores, 0)

    def get_specs(self) -> Self:
        """Return the partition spec of each array."""
        return jax.tree.map(lambda _: P(MODEL), self).replace(decoder_bias=P())

    def _normalise_input(self, x: TokenVectors) -> TokenVectors:
        shift, scale = self.compute_shift_and_scale(x)
        return (x - shift) / scale - self.decoder_bias[None]


def select_top_k(
    kernels: Kernels,
    k: int,
    x: TokenVectors,
    rows: LatentRows,
    bias: Float[Array, " latents"],
    axis: str | None,
) -> Codes:
    """Return the k largest positive activations.

    With the latents sharded over `axis`, each shard selects k candidates, and zeroes those that are not in
    the global top k. Indices stay local to the shard.
    """
    values, indices = kernels.select_latents(x, rows, bias, min(k, len(rows)))
    is_selected = values > 0
    if axis is not None and jax.lax.axis_size(axis) > 1:
        candidate_count = values.shape[1]
        all_values = jax.lax.all_gather(values, axis, axis=1, tiled=True)
        shard_indices = jax.lax.top_k(all_values, min(k, all_values.shape[1]))[1] // candidate_count
        # A shard's candidates are sorted, so the selected ones are a prefix.
        selected_count = (shard_indices == jax.lax.axis_index(axis)).sum(1, keepdims=True)
        is_selected &= jnp.arange(candidate_count)[None] < selected_count
    return Codes(jnp.where(is_selected, values, 0), indices)


def decode_shards(kernels: Kernels, codes: Codes, rows: LatentRows, axis: str | None) -> TokenVectors:
    """codes @ rows, summed over the shards of the latents."""
    partial_sum = kernels.decode_sparse(codes, rows)
    return partial_sum if axis is None else all_reduce_sum(partial_sum, axis)
