"""An intervention's effect on unrelated prompts, which are patched along the mean directions."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from sae_jax.control.sparse.candidates import Candidates, Fit
from sae_jax.control.sparse.evaluator import PatchEvaluator, PromptSet, compute_chunk_shapes
from sae_jax.control.sparse.passes import NO_POSITION, FinalHidden
from sae_jax.models.decoder import Decoder


class OffTarget:
    def __init__(self, decoder: Decoder, prompts: PromptSet, means: Candidates) -> None:
        self._evaluator, self._means = (
            PatchEvaluator(decoder, prompts, (), compute_chunk_shapes(prompts)),
            means,
        )
        self.prompt_count = len(prompts.rows)
        self.is_patched = (prompts.slot_positions != NO_POSITION).any(0)[[site.slot for site in means.sites]]
        """For each candidate, whether these prompts have its named position."""
        self._tangents: dict[int, tuple[np.ndarray, np.ndarray]] = {}

    def compute_kl(self, fits: Sequence[Fit]) -> Float[np.ndarray, "fits prompts"]:
        """KL(unpatched ‖ patched) at the last token."""
        finals = self._evaluator.compute_final_hiddens([self._means.build_edit(fit) for fit in fits])
        return np.array(
            [_compute_kl(self._evaluator.decoder, self._evaluator.final_hidden, final) for final in finals],
            np.float64,
        )

    def compute_curvature(self, support: Sequence[int]) -> Float[np.ndarray, "sites sites"]:
        """Return C = HᵀΩH / `count`. Near β = 0, the mean KL is βᵀCβ / 2.

        The cache holds residual-width vectors for each candidate, not logits.
        """
        evaluator, uncached = (
            self._evaluator,
            [index for index in support if index not in self._tangents and self.is_patched[index]],
        )
        for candidate, tangent in zip(
            uncached,
            evaluator.compute_tangents([[self._means.build_addition(index)] for index in uncached]),
            strict=True,
        ):
            self._tangents[candidate] = (
                tangent.ravel(),
                np.ravel(_compute_fisher_product(evaluator.decoder, evaluator.final_hidden, tangent)),
            )
        zero_pair = (np.zeros(evaluator.final_hidden.size),) * 2
        cached_pairs = np.array([self._tangents.get(index, zero_pair) for index in support]).reshape(
            -1, 2, evaluator.final_hidden.size
        )
        products = cached_pairs[:, 0].astype(np.float64) @ cached_pairs[:, 1].T / self.prompt_count
        return (products + products.T) / 2


@jax.jit
def _compute_kl(decoder: Decoder, clean: FinalHidden, patched: FinalHidden) -> Float[Array, " prompts"]:
    clean_log_probabilities = decoder.compute_log_probabilities(clean)
    log_ratio = decoder.compute_log_probabilities(patched) - clean_log_probabilities
    # Every term is non-negative, which avoids cancellation when the KL is small.
    return (jnp.exp(clean_log_probabilities) * (jnp.expm1(jnp.minimum(log_ratio, 80)) - log_ratio)).sum(-1)


@jax.jit
def _compute_fisher_product(decoder: Decoder, clean: FinalHidden, tangent: FinalHidden) -> FinalHidden:
    """Return JᵀΩJ · `tangent`, where J is the Jacobian of the logits in the final residual stream."""
    logits, forward = jax.linearize(decoder.compute_logits, clean)
    probabilities, logit_tangent = jax.nn.softmax(logits), forward(tangent)
    return jax.linear_transpose(forward, clean)(
        probabilities * (logit_tangent - (probabilities * logit_tangent).sum(-1, keepdims=True))
    )[0]
