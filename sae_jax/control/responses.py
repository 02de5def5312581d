"""Generates and judges greedy responses to the same prompts under many edits."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from sae_jax.control.judges.verdicts import CachedJudge
from sae_jax.models.batching import compute_padded_lengths, plan_batches
from sae_jax.models.decoder import LOGIT_TILE, Decoder
from sae_jax.models.generation import generate_edit_sweep
from sae_jax.models.hooks import Hook, Site
from sae_jax.models.language_model import LanguageModel
from sae_jax.probing.edits import NO_FEATURE, FeatureEdit
from sae_jax.probing.fit import get_site
from sae_jax.probing.steering import generate_steered
from sae_jax.runtime.execution import get_execution_config
from sae_jax.sae.sae import Sae

type Tokens = Int[np.ndarray, "edits prompts length"]


class JudgedResponses(NamedTuple):
    texts: list[list[str]]
    scores: Float[np.ndarray, "edits prompts"]
    """NaN where the judge returned no score."""


class Writer:
    def __init__(
        self, model: LanguageModel, prompts: Sequence[str], length: int, chat: bool | None = None
    ) -> None:
        self.model, self.prompts, self._length = model, list(prompts), length
        self._rows = model.source.prompt_rows(prompts, chat)
        model.source.architecture.check_context(max(map(len, self._rows)) + length - 1)

    @functools.cached_property
    def unsteered(self) -> Tokens:
        return self.steered(Site(0), np.zeros((1, self.model.decoder.architecture.width)))

    def steered(self, site: Site, vectors: Float[np.ndarray, "edits width"]) -> Tokens:
        return generate_steered(self.model.decoder, self._rows, site, vectors, self._length)

    def generate_ablated(self, sae: Sae, groups: Sequence[Sequence[int]]) -> Tokens:
        return self.generate_edited(build_feature_table(groups), functools.partial(make_ablation_hook, sae))

    def generate_edited(self, settings: np.ndarray, make_hook: Callable[[Array], Hook]) -> Tokens:
        """`make_hook` turns a batch of rows of `settings` into the edit of each."""
        return generate_edit_sweep(self.model.decoder, self._rows, settings, make_hook, self._length)

    def judge_responses(self, tokens: Tokens, judge: CachedJudge) -> JudgedResponses:
        texts = [
            [self.model.source.decode_generation(row) for row in edit_tokens]
            for edit_tokens in tokens.tolist()
        ]
        scores = judge.get_scores(
            [exchange for edit_texts in texts for exchange in zip(self.prompts, edit_texts, strict=True)]
        )
        return JudgedResponses(texts, scores.reshape(tokens.shape[:2]))

    def compute_mean_nll(self, tokens: Tokens) -> Float[np.ndarray, "edits prompts"]:
        """Return each response's mean NLL per token under the unedited model, including its end token."""
        prompt_indices = np.indices(tokens.shape[:2])[1].ravel()
        responses = np.column_stack([prompt_indices, tokens.reshape(-1, self._length)]).astype(np.int32)
        unique_responses, inverse_indices = np.unique(responses, axis=0, return_inverse=True)
        rows, means = [self._rows[index] for index in unique_responses[:, 0]], np.empty(len(unique_responses))

        def get_batch_size(_row_count: int, prompt_length: int) -> int:
            return min(
                2 * LOGIT_TILE // self._length,
                get_execution_config().chunk_token_count // (prompt_length + self._length - 1),
            )

        for batch in plan_batches(compute_padded_lengths(rows, self._length - 1), get_batch_size):
            generated = unique_responses[batch.indices, 1:]
            token_nll = _compute_token_nll(self.model.decoder, *batch.pad_rows(rows), generated)
            means[batch.indices] = np.asarray(token_nll, np.float64).mean(
                1, where=self._get_response_mask(generated)
            )
        return means[inverse_indices].reshape(tokens.shape[:2])

    def compute_distinct_ratio(self, tokens: Tokens) -> Float[np.ndarray, "edits prompts"]:
        """Return each response's ratio of distinct tokens to tokens."""
        rows = tokens.reshape(-1, self._length)
        ratios = [
            len(set(row[mask])) / mask.sum()
            for row, mask in zip(rows, self._get_response_mask(rows), strict=True)
        ]
        return np.reshape(ratios, tokens.shape[:2])

    def _get_response_mask(self, rows: Int[np.ndarray, "rows length"]) -> Bool[np.ndarray, "rows length"]:
        is_end_token = np.isin(rows, list(self.model.source.end_tokens))
        return np.cumsum(is_end_token, axis=1) - is_end_token == 0


def build_feature_table(groups: Sequence[Sequence[int]]) -> Int[np.ndarray, "groups size"]:
    max_group_size = max(map(len, groups))
    return np.array([[*group, *[NO_FEATURE] * (max_group_size - len(group))] for group in groups], np.int32)


def make_ablation_hook(sae: Sae, features: Int[Array, "#batch size"]) -> FeatureEdit:
    return FeatureEdit.create_ablation(sae.device_weights, get_site(sae), features)


@jax.jit
def _compute_token_nll(
    decoder: Decoder,
    prompts: Int[Array, "rows prompt"],
    prompt_mask: Bool[Array, "rows prompt"],
    generated: Int[Array, "rows length"],
) -> Float[Array, "rows length"]:
    tokens = jnp.hstack([prompts, generated[:, :-1]])
    stream = decoder.embed(tokens, jnp.hstack([prompt_mask, jnp.ones(generated[:, :-1].shape, bool)]))
    hidden = decoder.run(stream, ())[0].hidden[:, -generated.shape[1] :]
    return -jnp.take_along_axis(decoder.compute_log_probabilities(hidden), generated[..., None], axis=-1)[
        ..., 0
    ]
