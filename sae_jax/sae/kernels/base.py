"""Top-k and the three sparse products in plain JAX. The other modules override parts of them.

Only the encoder's product has to be dense. Decoding and every gradient touch k rows per token.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from sae_jax.runtime.hardware import compute_einsum
from sae_jax.sae.update import EncoderForm, Restarts, RowState, StepSize

TokenVectors = Float[Array, "tokens width"]
LatentRows = Float[Array, "latents width"]
PerLatent = Float[Array, " latents"]
Scores = Float[Array, "tokens latents"]
Values = Float[Array, "tokens k"]
Indices = Int[Array, "tokens k"]
EntryMask = Bool[Array, "tokens k"]

GROUP_SIZE = 32
"""Latents per group in the two-stage top-k."""


class Codes(NamedTuple):
    """Each token's active latents. Unused entries hold the value 0."""

    values: Float[Array, "*tokens k"]
    indices: Int[Array, "*tokens k"]

    def dense(self, latent_count: int) -> Float[Array, "*tokens latents"]:
        values, indices = (part.reshape(-1, part.shape[-1]) for part in self)
        # Unused entries may repeat an index, so each gets its own out-of-bounds column and is dropped.
        columns = jnp.where(values != 0, indices, latent_count + jnp.arange(values.shape[1])[None])
        entries = jnp.zeros((len(values), latent_count), values.dtype).at[
            jnp.arange(len(values))[:, None], columns
        ]
        return entries.set(values, mode="drop", unique_indices=True).reshape(
            *self.values.shape[:-1], latent_count
        )


class ProductRows(NamedTuple):
    """The weights as the sparse products read them."""

    decoder: LatentRows
    encoder: LatentRows


class SparseGradient(NamedTuple):
    """The factors of every per-latent gradient. An entry is one candidate latent of one token."""

    indices: Indices
    support: EntryMask
    """False where an entry contributes to no gradient."""
    values: Values
    score_gradient: Values
    threshold_gradient: Values | None
    mapped_inputs: Float[Array, "tokens input_width"]
    """The input after any shared map."""
    output_gradients: Float[Array, "segments tokens target_width"]
    latent_segments: Int[Array, " latents"]
    """Each latent's index into `output_gradients`. Only nested reconstructions have several segments."""


class LatentGradient(NamedTuple):
    decoder: LatentRows
    """Includes the encoder's gradient, if the encoder is tied to the decoder."""
    encoder_weights: LatentRows
    encoder_bias: PerLatent
    thresholds: PerLatent | None


@dataclasses.dataclass(frozen=True)
class Kernels:
    """Exact selection, row gathers, and gradients as dense products, which need no atomic addition."""

    dtype: str = "float32"
    """The dtype of the operands of dense products."""

    def round_operand[T](self, operands: T) -> T:
        """Convert a pytree of operands to the dtype in which the sparse products read them."""
        return operands

    def select_latents(
        self, x: TokenVectors, rows: LatentRows, bias: PerLatent, k: int, thresholds: PerLatent | None = None
    ) -> Codes:
        """Return the top k of x · row + bias. A score that is not above its entry of `thresholds` is 0."""
        rows = rows.astype(self.dtype)

        def select_tile(tile: TokenVectors) -> Codes:
            scores = compute_einsum("td,md->tm", tile, rows, self.dtype) + bias[None]
            return self.top_k(
                scores if thresholds is None else jnp.where(scores > thresholds[None], scores, 0), k
            )

        return self.map_token_tiles(select_tile, x)

    def decode_sparse(self, codes: Codes, rows: LatentRows) -> TokenVectors:
        """codes @ rows, as k gathers, which never write out [tokens, k, width]."""

        def add_column(total: TokenVectors, column: Codes) -> tuple[TokenVectors, None]:
            return total + column.values[:, None] * gather_rows(rows, column.indices), None

        zeros = jnp.zeros((len(codes.values), rows.shape[1]))
        return jax.lax.scan(add_column, zeros, Codes(codes.values.T, codes.indices.T), unroll=32)[0]

    def compute_sampled_dot(
        self, x: TokenVectors, indices: Indices, mask: EntryMask, rows: LatentRows
    ) -> Values:
        """x @ rows.T at `indices`. The result is undefined where `mask` is false."""
        return (x[:, None].astype(jnp.float32) * gather_rows(rows, jnp.where(mask, indices, 0))).sum(-1)

    def compute_row_gradient(self, codes: Codes, x: TokenVectors, latent_count: int) -> LatentRows:
        """codes.T @ x."""
        return compute_einsum("tm,td->md", self.densify_codes(codes, latent_count), x, self.dtype)

    def sum_by_latent(self, codes: Codes, latent_count: int) -> PerLatent:
        return self.densify_codes(codes, latent_count).sum(0, dtype=jnp.float32)

    def densify_codes(self, codes: Codes, latent_count: int) -> Scores:
        return codes._replace(values=codes.values.astype(self.dtype)).dense(latent_count)

    def sum_gradient(self, gradient: SparseGradient, form: EncoderForm) -> LatentGradient:
        """Multiply the factors out into one gradient row per latent."""
        indices, latent_count = gradient.indices, len(gradient.latent_segments)
        score_codes = Codes(gradient.score_gradient, indices)
        encoder = self.compute_row_gradient(score_codes, gradient.mapped_inputs, latent_count)
        masks = get_segment_masks(indices, gradient.latent_segments, len(gradient.output_gradients))
        parts = [encoder]
        for mask, output_gradient in zip(masks, gradient.output_gradients, strict=True):
            codes = Codes(jnp.where(mask, gradient.values, 0), self.sequence_after(parts[-1], indices))
            parts.append(self.compute_row_gradient(codes, output_gradient, latent_count))
        decoder = functools.reduce(jnp.add, parts if form.is_tied else parts[1:])
        bias, thresholds = jax.tree.map(
            lambda values: self.sum_by_latent(Codes(values, indices), latent_count),
            (gradient.score_gradient, gradient.threshold_gradient),
        )
        return LatentGradient(decoder, encoder, bias, thresholds)

    def top_k(self, scores: Scores, k: int) -> Codes:
        """Exact, in two stages: the k largest scores all lie in the k groups with the largest maxima."""
        token_count, latent_count = scores.shape
        if not is_grouped(latent_count, k):
            return self.select_largest(scores, k)
        # On a CPU, fusing the maxima into the product that made the scores slows that product down.
        grouped = jax.lax.optimization_barrier(scores).reshape(token_count, -1, GROUP_SIZE)
        return self.search_groups(grouped.max(-1), lambda groups: self.gather_groups(grouped, groups), k)

    def search_groups(
        self,
        maxima: Float[Array, "tokens groups"],
        gather_scores: Callable[[Indices], Float[Array, "tokens k size"]],
        k: int,
    ) -> Codes:
        groups = self.select_largest(maxima, k).indices
        values, indices = self.select_largest(gather_scores(groups).reshape(len(maxima), -1), k)
        return Codes(
            values,
            jnp.take_along_axis(groups, indices // GROUP_SIZE, axis=1) * GROUP_SIZE + indices % GROUP_SIZE,
        )

    def select_largest(self, scores: Scores, k: int) -> Codes:
        """Return each row's top k in descending order, in one stage."""
        return Codes(*jax.lax.top_k(scores, k))

    def gather_groups(
        self, grouped: Float[Array, "tokens groups size"], groups: Indices
    ) -> Float[Array, "tokens k size"]:
        return jnp.take_along_axis(grouped, groups[:, :, None], axis=1, mode="promise_in_bounds")

    def map_token_tiles(self, select: Callable[[TokenVectors], Codes], x: TokenVectors) -> Codes:
        return select(x)

    def sequence_after(self, predecessor: Float[Array, "rows columns"], indices: Indices) -> Indices:
        """Return `indices`, with a data dependency on `predecessor` where concurrent work is slower."""
        return indices


@runtime_checkable
class FusedUpdate(Protocol):
    """Kernels that apply a gradient without writing its matrices, and keep the rounded rows up to date."""

    def apply_gradient(
        self,
        gradient: SparseGradient,
        form: EncoderForm,
        state: RowState,
        rows: ProductRows,
        step_size: StepSize,
        restarts: Restarts,
    ) -> tuple[RowState, ProductRows, tuple[PerLatent, PerLatent | None]]:
        """Return the updated `state` and `rows`, and the gradients of the encoder bias and the thresholds."""


def is_grouped(latent_count: int, k: int) -> bool:
    """Whether top-k gains from two stages."""
    return latent_count % GROUP_SIZE == 0 and latent_count >= 2 * k * GROUP_SIZE


def get_segment_masks(
    indices: Indices, latent_segments: Int[Array, " latents"], segment_count: int
) -> list[EntryMask]:
    if segment_count == 1:
        return [jnp.ones(indices.shape, bool)]
    return [gather_rows(latent_segments, indices) == segment for segment in range(segment_count)]


def gather_rows(rows: Array, indices: Int[Array, "*shape"]) -> Array:
    return jnp.asarray(rows).at[indices].get(mode="promise_in_bounds")
