"""Statistics on synthetic data, and the calibration and power of verdicts in simulated studies."""

import collections
import itertools

import numpy as np
import pytest
import scipy.sparse
import scipy.stats

from sae_jax import stats
from sae_jax.config.studies import SharingConfig
from sae_jax.control.decision import decide_verdict
from sae_jax.control.matching import count_controls, match_controls
from sae_jax.features.sharing import PairedSums


def accumulate_sums(first, second, lengths, batch_size=512):
    sums = PairedSums(first.shape[1], lengths, SharingConfig())
    for start in range(0, len(lengths), batch_size):
        sums.add(first[start : start + batch_size], second[start : start + batch_size])
    return sums


@pytest.fixture(scope="module")
def planted_data():
    rng, pair_count, features_per_kind = np.random.default_rng(0), 5000, 60
    lengths = np.round(rng.lognormal(3, 0.45, pair_count))

    def sample_sparse():
        return (
            rng.random((pair_count, features_per_kind)) < rng.uniform(0.01, 0.1, features_per_kind)
        ) * rng.uniform(1, 3, (pair_count, features_per_kind))

    shared_signal, zeros = sample_sparse(), np.zeros((pair_count, features_per_kind))

    def sample_shared():
        return (
            shared_signal
            * (rng.random(shared_signal.shape) < 0.9)
            * rng.uniform(0.7, 1.3, shared_signal.shape)
        )

    def sample_length_driven():
        return np.maximum(
            np.log(lengths)[:, None] + rng.normal(0, 0.25, (pair_count, features_per_kind)) - 2, 0
        )

    first = np.hstack([sample_shared(), sample_length_driven(), sample_sparse(), zeros, sample_sparse()])
    second = np.hstack([sample_shared(), sample_length_driven(), zeros, sample_sparse(), sample_sparse()])
    kinds = np.repeat(
        ["shared", "length_driven", "specific_first", "specific_second", "mixed"], features_per_kind
    )
    return first, second, lengths, kinds


def test_planted_kinds_are_recovered(planted_data):
    *data, true_kinds = planted_data
    sums = accumulate_sums(*data)
    predicted_kinds = sums.compute_sharing().get_kinds()
    for kind in set(true_kinds):
        assert (predicted_kinds[true_kinds == kind] == kind).mean() >= 0.95
        assert (true_kinds[predicted_kinds == kind] == kind).mean() >= 0.95
    summary = sums.summarise()
    assert summary["interval"][0] <= summary["share"] == pytest.approx(0.2, abs=0.01)
    assert summary["shuffled_share"] < 0.01


def test_batched_correlations_match_numpy(planted_data):
    first, second, lengths, _ = planted_data
    sums = accumulate_sums(first, second, lengths, batch_size=77)
    bins, sharing = sums._bin, sums.compute_sharing()
    for feature in (0, 70, 250):
        x, y = first[:, feature], second[:, feature]
        centred = (
            side - (np.bincount(bins, side) / np.maximum(np.bincount(bins), 1))[bins] for side in (x, y)
        )
        assert sharing.r[feature] == pytest.approx(np.corrcoef(*centred)[0, 1], abs=1e-4)
        assert sharing.unbinned_r[feature] == pytest.approx(np.corrcoef(x, y)[0, 1], abs=1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_auc_matches_mann_whitney_with_ties(seed):
    rng = np.random.default_rng(seed)
    scores = rng.integers(0, 4, (60, 9)) * (rng.random((60, 9)) < 0.4)
    positive = rng.random(60) < 0.3
    scores[:, 3] = 0
    expected = scipy.stats.mannwhitneyu(scores[positive], scores[~positive]).statistic / (
        positive.sum() * (~positive).sum()
    )
    np.testing.assert_allclose(stats.compute_auc(scipy.sparse.csr_array(scores), positive), expected)
    assert stats.compute_auc_with_interval(scores[:, 0], positive)[0] == pytest.approx(expected[0])


def test_auc_interval_coverage():
    rng, positive, true_auc = np.random.default_rng(0), np.arange(200) < 80, scipy.stats.norm.cdf(2**-0.5)
    intervals = [
        stats.compute_auc_with_interval(rng.standard_normal(200) + positive, positive)[1] for _ in range(400)
    ]
    assert 0.92 < np.mean([low <= true_auc <= high for low, high in intervals]) < 0.98


@pytest.mark.parametrize(("label_count", "true_auc"), [(2, 0.8), (4, 0.9), (16, 0.98)])
def test_auc_interval_coverage_in_small_samples(label_count, true_auc):
    rng, positive = np.random.default_rng(0), np.arange(2 * label_count) < label_count
    shift = 2**0.5 * scipy.stats.norm.ppf(true_auc) * positive
    intervals = [
        stats.compute_auc_with_interval(rng.standard_normal(len(positive)) + shift, positive)[1]
        for _ in range(200)
    ]
    assert np.mean([low <= true_auc <= high for low, high in intervals]) > 0.92


def test_auc_interval_has_positive_width_under_separation_and_ties():
    positive = np.arange(4) < 2
    assert stats.compute_auc_with_interval(positive * 1.0, positive)[1] == [pytest.approx(0.37, abs=0.03), 1]
    assert stats.compute_auc_with_interval(positive * -1.0, positive)[1] == [0, pytest.approx(0.63, abs=0.03)]
    low, high = stats.compute_auc_with_interval(np.zeros(4), positive)[1]
    assert low < 0.2 < 0.8 < high


def test_p_values_match_enumeration():
    assert stats.compute_rank_p(
        np.array([[first, 1, 2, 3, 4] for first in (4.5, 3.5, 2.5)])
    ) == pytest.approx(np.mean([sum(r) >= 9 for r in itertools.product(range(5), repeat=3)]))
    tied = np.array([[1, 0, 0, 1], [0, 0, 0, 0], [2, 1, 2, 3], [5, 0, 0, 0]])
    ranks = scipy.stats.rankdata(tied, axis=1)
    assert stats.compute_rank_p(tied) == pytest.approx(
        np.mean([sum(choice) >= ranks[:, 0].sum() for choice in itertools.product(*ranks)])
    )
    assert stats.compute_diagonal_p(np.eye(5), np.random.default_rng(0)) == pytest.approx(1 / 120)
    assert stats.apply_holm_correction([0.04, 0.01, 0.03]) == pytest.approx([0.06, 0.03, 0.06])


def compute_verdict(tested, controls):
    """Return the verdict that the ranks decide. An unbounded interval excludes `null`."""
    effects = np.column_stack([tested, controls])
    p_values = stats.compute_rank_p(effects), stats.compute_rank_p(-effects)
    return decide_verdict(*p_values, 1, [-np.inf, np.inf], alpha=0.05, smallest_effect=0.1)["verdict"]


def simulate_verdicts(feature_count, factor):
    """1,000 studies: lognormal effects with σ = 1, 200 prompts of which a tenth fire, and t₃ noise."""
    rng, shape = np.random.default_rng(feature_count), (feature_count, 1 + count_controls(feature_count))
    verdicts = collections.Counter()
    for _ in range(1000):
        effects = rng.lognormal(0, 1, shape) * np.where(np.arange(shape[1]) == 0, factor, 1)
        counts = np.maximum(rng.binomial(200, 0.1, shape), 10)
        noise = (rng.standard_t(3, (*shape, 40)) * (np.arange(40) < counts[..., None])).sum(-1) / counts
        verdicts[compute_verdict((effects + noise)[:, 0], (effects + noise)[:, 1:])] += 1
    print(feature_count, factor, dict(verdicts))
    return verdicts


def test_verdicts_are_calibrated_and_have_power():
    assert simulate_verdicts(1, 1)["beyond_controls"] <= 70
    nulls = simulate_verdicts(30, 1)
    assert nulls["beyond_controls"] <= 70
    assert nulls["opposite_sign"] <= 70
    assert simulate_verdicts(30, 2)["beyond_controls"] >= 750
    assert simulate_verdicts(30, 3)["beyond_controls"] >= 950


def test_matched_controls_remove_confounding():
    rng, false_positive_counts = np.random.default_rng(0), collections.Counter()
    for _ in range(100):
        covariates = rng.standard_normal((3000, 3))
        effects = np.exp(covariates[:, 0] + 0.7 * rng.standard_normal(3000))
        order = np.argsort(-(0.5 * covariates[:, 0] + rng.standard_normal(3000))).tolist()
        tested, pool = order[:30], order[30:]
        matched, balance = match_controls(covariates, tested, pool)
        assert np.abs(balance.mean(0)).max() < 0.25
        for name, controls in (("matched", matched), ("uniform", rng.choice(pool, matched.shape))):
            false_positive_counts[name] += (
                compute_verdict(effects[tested], effects[controls]) == "beyond_controls"
            )
    print(false_positive_counts)
    assert false_positive_counts["matched"] <= 10
    assert false_positive_counts["uniform"] >= 90
