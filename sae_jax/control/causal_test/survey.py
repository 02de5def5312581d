"""Statistics of every feature that are known before any edit: where it fires, and on what."""

import functools
import heapq
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import scipy.sparse
from jaxtyping import Bool, Float, Int

from sae_jax.config.schema import DataConfig
from sae_jax.control.sweep import Sweep
from sae_jax.control.tasks.task_files import load_neutral_prompts
from sae_jax.features.descriptions import list_main_tokens
from sae_jax.probing.encoded import EncodedBatch
from sae_jax.probing.lens import FeatureId, Lens
from sae_jax.probing.prompt_table import NO_TOKEN, PromptTable

COVARIATES = ("log firing rate", "log size", "log-probability")
MARK_COUNT = 10


class FeatureSurvey:
    """Both tables are by language. Covariates come from `selection`, and firing counts from `tested`."""

    def __init__(
        self, lens: Lens, selection: Mapping[str, PromptTable], tested: Mapping[str, PromptTable]
    ) -> None:
        self.lens, self.languages, self._tested = lens, list(tested), tested
        self._sweeps = {language: Sweep(lens, table) for language, table in selection.items()}
        self._encoded = {
            language: lens.encode_on_device(table.tokens)[0] for language, table in tested.items()
        }
        self._ids, self._token_texts = {}, {}
        for language in tested:
            tables = selection[language].tokens, tested[language].tokens
            self._ids[language] = np.concatenate([table.ids for table in tables])
            self._token_texts[language] = np.concatenate(
                [table.decode_tokens(lens.model.source) for table in tables]
            )
        self.get_codes = functools.cache(self._stack_codes)
        self.get_covariates = functools.cache(self._compute_covariates)

    @property
    def covariate_names(self) -> list[str]:
        return [f"{name} ({language})" for language in self.languages for name in COVARIATES]

    @functools.cached_property
    def firing_counts(self) -> list[Int[np.ndarray, " latents"]]:
        """For each SAE, the test prompts on which each feature fires, in the language with the fewest."""
        return [
            np.min([self._find_firing_prompts(sae, language).sum(0) for language in self.languages], axis=0)
            for sae in range(len(self.lens.saes))
        ]

    def count_joint_firing_prompts(self, features: Sequence[FeatureId]) -> int:
        """Count the test prompts on which any of `features` fires, in the language with the fewest."""
        return min(
            sum(self._find_firing_prompts(sae, language)[:, [latent]] for sae, latent in features).nnz  # type: ignore[union-attr]
            for language in self.languages
        )

    def get_live_mask(self, sae: int) -> Bool[np.ndarray, " latents"]:
        """Neutral prompts count too, since prompts of one template activate few features."""
        return (self.get_codes(sae).count_nonzero(0) > 0) | (self._neutral.codes[sae].count_nonzero(0) > 0)

    def get_marking_mask(self, sae: int) -> Bool[np.ndarray, " latents"]:
        """Return the features that have marks in every language."""
        return np.all([self.get_codes(sae, language).sum(0) != 0 for language in self.languages], axis=0)

    def get_maximum(self, feature: FeatureId) -> float:
        return float(abs(self.get_codes(feature.sae)[:, [feature.latent]]).max())

    def find_marks(self, features: Sequence[FeatureId], language: str) -> list[int]:
        """Return the ids with the largest summed activation, padded to `MARK_COUNT` with `NO_TOKEN`."""
        sums = self._sum_by_key(features, language, self._ids[language])
        top_ids = heapq.nlargest(MARK_COUNT, sums, sums.__getitem__)
        # A vector's activations are signed.
        marks = top_ids[:1] + [token for token in top_ids[1:] if sums[token] > 0]
        return marks + [NO_TOKEN] * (MARK_COUNT - len(marks))

    def describe_tokens(self, feature: FeatureId) -> list[str]:
        """Return the tokens on which the feature fires most, alternating between the languages."""
        lists = (
            list_main_tokens(self._sum_by_key([feature], name, texts))
            for name, texts in self._token_texts.items()
        )
        return list(dict.fromkeys(filter(None, itertools.chain(*itertools.zip_longest(*lists)))))

    def _sum_by_key(self, features: Sequence[FeatureId], language: str, keys: np.ndarray) -> dict[Any, float]:
        """Sum the activations of `features` over the tokens that have equal `keys`."""
        column = sum(self.get_codes(sae, language)[:, [latent]] for sae, latent in features).tocoo()  # type: ignore[union-attr]
        unique_keys, inverse = np.unique(keys[column.row], return_inverse=True)
        return dict(zip(unique_keys.tolist(), np.bincount(inverse, column.data).tolist(), strict=True))

    @functools.cached_property
    def _neutral(self) -> EncodedBatch:
        return self.lens.encode(load_neutral_prompts(None, DataConfig()))

    def _list_batches(self, language: str) -> list[EncodedBatch]:
        return [self._sweeps[language].encoded, self._encoded[language]]

    def _stack_codes(self, sae: int, language: str | None = None) -> scipy.sparse.csc_array:
        batches = itertools.chain(*map(self._list_batches, [language] if language else self.languages))
        return scipy.sparse.vstack([batch.get_scaled_codes(sae) for batch in batches], format="csc")

    def _find_firing_prompts(self, sae: int, language: str) -> scipy.sparse.csr_array:
        return self._encoded[language].find_firing_texts(sae, self._tested[language].reaches_readout)

    def _compute_covariates(self, sae: int) -> Float[np.ndarray, "latents covariates"]:
        """Return `COVARIATES` for each language. They are not finite for a feature that never fires."""
        norms, columns = np.linalg.norm(self.lens.get_decoder_rows(sae), axis=1), []
        for sweep in self._sweeps.values():
            is_predicting = sweep.encoded.mask[sae] & (sweep.table.next_ids != NO_TOKEN)
            codes = sweep.encoded.get_scaled_codes(sae)[is_predicting]
            is_active = (codes > 0).astype(np.float64)
            counts, log_probabilities = is_active.sum(0), sweep.predictions.next_log_probabilities
            with np.errstate(all="ignore"):
                columns += [
                    np.log(counts / codes.shape[0]),
                    np.log(norms * codes.sum(0) / counts),
                    is_active.T @ log_probabilities[is_predicting] / counts,
                ]
        return np.column_stack(columns)
