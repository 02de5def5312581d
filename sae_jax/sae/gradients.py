"""The training loss and its gradient.

The backward pass is written out, since `jax.grad` would return a gradient matrix for each weight matrix.
Here the gradient stays as sparse factors, which a kernel can sum and apply one latent at a time.
"""

import dataclasses
import functools
import itertools
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int

from sae_jax.runtime.hardware import compute_einsum
from sae_jax.sae.autoencoder import decode_shards, select_top_k
from sae_jax.sae.kernels import Codes, Kernels, PerLatent, ProductRows, SparseGradient, TokenVectors
from sae_jax.sae.kernels.base import get_segment_masks
from sae_jax.sae.parameters import InputMap, Parameters
from sae_jax.sae.types.topk import Candidates, Selection, TopK
from sae_jax.sae.update import EncoderForm


class TokenBatch(NamedTuple):
    """Scaled activations. An autoencoder's target is its input."""

    inputs: Float[Array, "tokens input_width"]
    targets: Float[Array, "tokens target_width"]
    mask: Bool[Array, " tokens"]


class BatchOutputs(NamedTuple):
    """The results of the forward pass that resampling and the metrics use."""

    codes: Codes
    residual: TokenVectors
    """The target less the reconstruction, and 0 on masked tokens."""
    mapped_inputs: TokenVectors
    batch_threshold: Float[Array, ""] | None


class Gradient(NamedTuple):
    terms: tuple[SparseGradient, ...]
    """The reconstruction's and, if it is on, that of AuxK."""
    decoder_bias: Float[Array, " target_width"]
    input_map: InputMap | None
    """This shard's contribution."""


@dataclasses.dataclass(frozen=True)
class Objective:
    """The summed squared error of each prefix, the type's penalty, and `auxk` times AuxK's squared error."""

    form: EncoderForm
    sae_type: TopK
    auxk: float
    kernels: Kernels
    axis: str | None = None

    def get_product_rows(self, parameters: Parameters) -> ProductRows:
        encoder = self.form.compose_encoder(parameters.decoder, parameters.encoder_weights)
        return self.kernels.round_operand(ProductRows(parameters.decoder, encoder))

    def backpropagate(
        self, parameters: Parameters, rows: ProductRows, batch: TokenBatch, is_dead: Bool[Array, " latents"]
    ) -> tuple[Gradient, BatchOutputs]:
        kernels, mapped_inputs = self.kernels, batch.inputs
        chex.assert_shape(batch.inputs, (len(batch.mask), rows.encoder.shape[1]))
        chex.assert_shape(batch.targets, (len(batch.mask), rows.decoder.shape[1]))
        if parameters.input_map is not None:
            mapped_inputs = compute_einsum("td,de->te", batch.inputs, parameters.input_map, kernels.dtype)
        mapped_inputs = kernels.round_operand(mapped_inputs)
        term, decoder_bias, outputs = self._backpropagate_reconstruction(
            parameters, rows, mapped_inputs, batch
        )
        terms = [term]
        if self.auxk:
            dead_bias = jnp.where(is_dead, parameters.encoder_bias, -jnp.inf)
            terms.append(self._backpropagate_auxk(rows, dead_bias, outputs, batch.mask))
        if parameters.input_map is None:
            return Gradient(tuple(terms), decoder_bias, None), outputs
        mapped_input_gradient = functools.reduce(
            jnp.add,
            (kernels.decode_sparse(Codes(term.score_gradient, term.indices), rows.encoder) for term in terms),
        )
        input_map = compute_einsum("td,te->de", batch.inputs, mapped_input_gradient, kernels.dtype)
        terms = [
            term._replace(indices=kernels.sequence_after(mapped_input_gradient, term.indices))
            for term in terms
        ]
        return Gradient(tuple(terms), decoder_bias, input_map), outputs

    def densify_gradient(self, gradient: Gradient) -> Parameters:
        sums = [self.kernels.sum_gradient(term, self.form) for term in gradient.terms]
        # AuxK has no gradient for the thresholds.
        rows_and_bias = functools.reduce(optax.tree.add, (part[:3] for part in sums))
        return Parameters(*rows_and_bias, gradient.decoder_bias, gradient.input_map, sums[0].thresholds)

    def _backpropagate_reconstruction(
        self, parameters: Parameters, rows: ProductRows, mapped_inputs: TokenVectors, batch: TokenBatch
    ) -> tuple[SparseGradient, Float[Array, " width"], BatchOutputs]:
        sae_type, kernels, thresholds = self.sae_type, self.kernels, parameters.thresholds
        bias = parameters.encoder_bias if thresholds is None else parameters.encoder_bias - thresholds
        scores, indices = self._select_candidates(sae_type.capacity, mapped_inputs, rows, bias, batch.mask)

        def activate(scores: Array, entry_thresholds: Array | None) -> tuple[tuple[Array, Array], Selection]:
            selection = sae_type.select_active(Candidates(scores, entry_thresholds, batch.mask, self.axis))
            return (selection.values, jnp.float32(selection.penalty)), selection

        entry_thresholds = None if thresholds is None else thresholds[indices]
        _, pull_back, selection = jax.vjp(activate, scores, entry_thresholds, has_aux=True)
        values = selection.values

        latent_segments, segment_count = self._get_segments(len(rows.decoder))
        masks = get_segment_masks(indices, latent_segments, segment_count)
        parts = (
            decode_shards(kernels, Codes(jnp.where(mask, values, 0), indices), rows.decoder, self.axis)
            for mask in masks
        )
        centered_targets = batch.targets - parameters.decoder_bias[None]
        residuals = [
            jnp.where(batch.mask[:, None], centered_targets - reconstruction, 0)
            for reconstruction in itertools.accumulate(parts)
        ]
        # A segment's latents are in every prefix from its own to the last.
        output_gradients = -2 * jnp.stack([*itertools.accumulate(residuals[::-1])][::-1])
        rounded_gradients = kernels.round_operand(output_gradients)

        value_gradient = jnp.zeros_like(values)
        for mask, output_gradient in zip(masks, rounded_gradients, strict=True):
            mask &= selection.support
            dots = kernels.compute_sampled_dot(output_gradient, indices, mask, rows.decoder)
            value_gradient = jnp.where(mask, dots, value_gradient)
        score_gradient, threshold_gradient = pull_back((value_gradient, jnp.float32(1)))
        term = SparseGradient(
            indices,
            selection.support,
            values,
            score_gradient,
            threshold_gradient,
            mapped_inputs,
            rounded_gradients,
            latent_segments,
        )
        outputs = BatchOutputs(
            Codes(values, indices), residuals[-1], mapped_inputs, selection.batch_threshold
        )
        return term, output_gradients[0].sum(0), outputs

    def _backpropagate_auxk(
        self, rows: ProductRows, dead_bias: PerLatent, outputs: BatchOutputs, mask: Bool[Array, " tokens"]
    ) -> SparseGradient:
        """The dead latents reconstruct the residual, which counts as a constant."""
        kernels, mapped_inputs = self.kernels, outputs.mapped_inputs
        values, indices = codes = self._select_candidates(
            max(outputs.residual.shape[1] // 2, 1), mapped_inputs, rows, dead_bias, mask
        )
        error = decode_shards(kernels, codes, rows.decoder, self.axis) - outputs.residual
        output_gradient, support = kernels.round_operand(2 * self.auxk * error), values > 0
        dots = kernels.compute_sampled_dot(output_gradient, indices, support, rows.decoder)
        segments = jnp.zeros(len(dead_bias), jnp.int32)
        return SparseGradient(
            indices,
            support,
            values,
            jnp.where(support, dots, 0),
            None,
            mapped_inputs,
            output_gradient[None],
            segments,
        )

    def _select_candidates(
        self,
        count: int,
        mapped_inputs: TokenVectors,
        rows: ProductRows,
        bias: PerLatent,
        mask: Bool[Array, " tokens"],
    ) -> Codes:
        values, indices = select_top_k(self.kernels, count, mapped_inputs, rows.encoder, bias, self.axis)
        return Codes(jnp.where(mask[:, None], values, 0), indices)

    def _get_segments(self, shard_size: int) -> tuple[Int[Array, " latents"], int]:
        """Return the index of each latent's first prefix, and the number of prefixes."""
        axis = self.axis
        shard, shard_count = (0, 1) if axis is None else (jax.lax.axis_index(axis), jax.lax.axis_size(axis))
        boundaries = jnp.array(self.sae_type.get_prefix_sizes(shard_size * shard_count), jnp.int32)
        latent_indices = shard * shard_size + jnp.arange(shard_size)
        return (latent_indices[:, None] >= boundaries[None]).sum(1), len(boundaries) + 1
