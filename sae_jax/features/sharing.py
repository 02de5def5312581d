"""Cross-lingual feature correlations on translation pairs, from running sums of fixed size."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.sparse
from jaxtyping import Float, Int

from sae_jax.config.studies import SharingConfig

BLOCK_COUNT, BOOTSTRAP_COUNT = 50, 200
THRESHOLDS = np.linspace(0.1, 0.9, 17)


@dataclasses.dataclass(frozen=True)
class Sharing:
    """Per-feature statistics. A correlation is 0 if either language has zero variance."""

    r: Float[np.ndarray, " latents"]
    unbinned_r: Float[np.ndarray, " latents"]
    shuffled_r: Float[np.ndarray, " latents"]
    sentences: Float[np.ndarray, "2 latents"]
    """Per language, the number of sentences in which each feature fires."""
    config: SharingConfig

    @property
    def eligible(self) -> np.ndarray:
        return _get_eligible_mask(self.sentences, self.config)

    def get_shared_mask(self, r: Float[np.ndarray, " latents"], threshold: float | None = None) -> np.ndarray:
        return _get_bilingual_mask(self.sentences, self.config) & (r > (threshold or self.config.threshold))

    def compute_shared_fraction(
        self, r: Float[np.ndarray, " latents"], threshold: float | None = None
    ) -> float:
        return float(self.get_shared_mask(r, threshold).sum() / max(self.eligible.sum(), 1))

    def get_kinds(self, languages: tuple[str, ...] = ("first", "second")) -> np.ndarray:
        is_specific = self.sentences > self.config.specific * self.sentences.sum(0)
        conditions = [
            ~self.eligible,
            self.get_shared_mask(self.r),
            self.get_shared_mask(self.unbinned_r),
            *is_specific,
        ]
        return np.select(
            conditions,
            ["rare", "shared", "length_driven", *(f"specific_{name}" for name in languages)],
            "mixed",
        )

    def rank_shared(self) -> list[int]:
        """Return the indices of the shared features, in descending order of `r`."""
        order = np.argsort(-self.r, kind="stable")
        return order[self.get_shared_mask(self.r)[order]].tolist()


class PairedSums:
    """Call `add` on each batch of pairs in order, with dense or sparse pooled codes [pairs, latents]."""

    def __init__(
        self, latent_count: int, lengths: Sequence[int], config: SharingConfig, seed: int = 0
    ) -> None:
        self._config, self._rng, self._pair_count = config, np.random.default_rng(seed), 0
        pair_lengths, bin_count = np.asarray(lengths), config.length_bins
        # Quantile bins would put all the longest pairs, whose lengths vary most, into one bin.
        self._bin = np.digitize(
            np.sqrt(pair_lengths), np.histogram_bin_edges(np.sqrt(pair_lengths), bin_count)[1:-1]
        )
        self._block_indices = self._rng.permutation(len(pair_lengths)) % BLOCK_COUNT
        self._pair_counts = np.zeros((BLOCK_COUNT, bin_count))
        self._sums = np.zeros((2, BLOCK_COUNT, bin_count, latent_count), np.float32)
        # Axis 0: sum of squares (2 languages), firing count (2 languages), products, shuffled products.
        self._moments = np.zeros((6, BLOCK_COUNT, latent_count))

    def add(self, first: Any, second: Any) -> None:
        x, y = (scipy.sparse.csr_array(side, dtype=np.float64) for side in (first, second))
        batch = slice(self._pair_count, self._pair_count + x.shape[0])
        bins, blocks, self._pair_count = self._bin[batch], self._block_indices[batch], batch.stop
        np.add.at(self._pair_counts, (blocks, bins), 1)
        for sums, side in zip(self._sums, (x.tocoo(), y.tocoo()), strict=True):
            np.add.at(sums, (blocks[side.row], bins[side.row], side.col), side.data)
        terms = (x * x, y * y, x > 0, y > 0, x * y, x * y[self._sample_partners(bins)])
        for moment, term in zip(self._moments, (term.tocoo() for term in terms), strict=True):
            np.add.at(moment, (blocks[term.row], term.col), term.data)

    def compute_sharing(self) -> Sharing:
        return _compute_sharing(
            np.ones(BLOCK_COUNT), self._pair_counts, self._sums, self._moments, self._config
        )

    def summarise(self) -> dict[str, Any]:
        sharing = self.compute_sharing()
        shared_fraction, margin = (
            sharing.compute_shared_fraction(sharing.r),
            1.96 * np.std(self._bootstrap_shared_fractions(), ddof=1),
        )
        shared_count, eligible_count = (
            int(sharing.get_shared_mask(sharing.r).sum()),
            int(sharing.eligible.sum()),
        )
        fraction_metrics = {
            "share": shared_fraction,
            "interval": np.clip([shared_fraction - margin, shared_fraction + margin], 0, 1).tolist(),
            "shuffled_share": sharing.compute_shared_fraction(sharing.shuffled_r),
        }
        return {
            **(fraction_metrics if eligible_count else dict.fromkeys(fraction_metrics)),
            "shared": shared_count,
            "eligible": eligible_count,
            "share_of_width": shared_count / len(sharing.r),
            "curve": {
                "thresholds": THRESHOLDS.round(2).tolist(),
                "shares": [sharing.compute_shared_fraction(sharing.r, threshold) for threshold in THRESHOLDS],
            },
            "null_reasons": {}
            if eligible_count
            else dict.fromkeys(fraction_metrics, "no feature fires in enough sentences"),
        }

    def _bootstrap_shared_fractions(self) -> Float[np.ndarray, " bootstraps"]:
        """Return bootstrap samples of the shared fraction, correlating only features that can pass."""
        block_weights = self._rng.multinomial(
            BLOCK_COUNT, np.full(BLOCK_COUNT, 1 / BLOCK_COUNT), BOOTSTRAP_COUNT
        )
        sentence_counts = block_weights @ self._moments[2:4]
        is_candidate = _get_bilingual_mask(sentence_counts, self._config).any(0)
        sums, moments = (array.compress(is_candidate, axis=-1) for array in (self._sums, self._moments))
        samples = (
            _compute_sharing(weights, self._pair_counts, sums, moments, self._config)
            for weights in block_weights
        )
        shared_counts = [sample.get_shared_mask(sample.r).sum() for sample in samples]
        return shared_counts / np.maximum(_get_eligible_mask(sentence_counts, self._config).sum(1), 1)

    def _sample_partners(self, bins: Int[np.ndarray, " pairs"]) -> Int[np.ndarray, " pairs"]:
        """Return a random other pair from each pair's length bin, or from an adjacent bin for a singleton."""
        order = np.lexsort((self._rng.random(len(bins)), bins))
        partners = np.empty_like(order)
        partners[order] = np.roll(order, 1)
        for group in np.split(order, np.flatnonzero(np.diff(bins[order])) + 1):
            if len(group) > 1:
                partners[group] = np.roll(group, 1)
        return partners


def _get_eligible_mask(sentence_counts: Float[np.ndarray, "2 *shape"], config: SharingConfig) -> np.ndarray:
    return sentence_counts.max(0) >= config.sentences


def _get_bilingual_mask(sentence_counts: Float[np.ndarray, "2 *shape"], config: SharingConfig) -> np.ndarray:
    return sentence_counts.min(0) >= config.sentences


def _compute_sharing(
    weights: Float[np.ndarray, " blocks"],
    block_pair_counts: Float[np.ndarray, "blocks bins"],
    block_sums: Float[np.ndarray, "2 blocks bins latents"],
    block_moments: Float[np.ndarray, "6 blocks latents"],
    config: SharingConfig,
) -> Sharing:
    """Return the statistics of a sample in which each block occurs `weights` times."""
    pair_counts, moments = weights @ block_pair_counts, weights @ block_moments
    sums = np.stack([np.tensordot(weights.astype(np.float32), side, 1) for side in block_sums]).astype(
        np.float64
    )

    def compute_correlation(
        products: np.ndarray, sums: np.ndarray, pair_counts: np.ndarray
    ) -> Float[np.ndarray, " latents"]:
        means = sums / np.maximum(pair_counts, 1)[:, None]
        variations = moments[:2] - (sums * means).sum(1)
        # The variance of a constant feature is rounding error, so compare with a relative tolerance.
        has_variance = (variations > 1e-5 * moments[:2]).all(0)
        covariation = products - (sums[0] * means[1]).sum(0)
        return np.where(
            has_variance, covariation / np.sqrt(np.where(has_variance, variations.prod(0), 1)), 0
        ).clip(-1, 1)

    unbinned = compute_correlation(moments[4], sums.sum(1, keepdims=True), pair_counts.sum(keepdims=True))
    r, shuffled = (compute_correlation(products, sums, pair_counts) for products in moments[4:])
    return Sharing(r, unbinned, shuffled, moments[2:4], config)
