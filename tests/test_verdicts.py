"""The verdicts of `causal_test` and `layer_scan` on planted effects, ties and missing scores."""

import dataclasses

import numpy as np
import pytest
from tiny import documents

from sae_jax import stats
from sae_jax.config.judge import JudgeConfig
from sae_jax.config.scan import ScanConfig
from sae_jax.config.studies import PlannedTestConfig
from sae_jax.control.causal import run_plan
from sae_jax.control.causal_test.inference import Measurements, decide_tests
from sae_jax.control.judges import make_judges
from sae_jax.control.plan import Readout, make_plan
from sae_jax.control.scan.findings import summarise_scan


def run_causal_test(tested_effects, sign=-1, noise=0.0, control_count=4):
    shape = (len(tested_effects), 1 + control_count, 16)
    sums = noise * np.random.default_rng(0).standard_normal(shape)
    sums[:, 0] += np.asarray(tested_effects)[:, None]
    return decide_tests([Measurements(sums, np.ones(shape), sign, {})], 0.05, np.random.default_rng(0))[0]


def run_scan(changes, **settings):
    """One cell per layer. The upper half of the layers is late."""
    cell = {"grouping": "cluster", "dose": 1, "group": [0], "members": [[0]], "surprise": [1]}
    cells = [
        {**cell, "layer": layer, "changes": cell_changes, "fluent": np.ones(cell_changes.shape, bool)}
        for layer, cell_changes in enumerate(changes)
    ]
    return summarise_scan([{"cells": cells}], ScanConfig(**settings), len(cells) // 2, True, 4, 3)


def test_causal_effect_against_the_planned_sign_is_opposite_sign():
    assert run_causal_test([4] * 30, noise=0.1)["verdict"] == "opposite_sign"


def test_causal_ties_do_not_count_against_an_effect():
    test = run_causal_test([-4] * 12 + [0] * 18)
    assert (test["verdict"], test["effect"]) == ("beyond_controls", pytest.approx(-1.6))
    test = run_causal_test([0] * 30)
    assert (test["verdict"], test["p"], test["opposite_p"]) == ("null", 1, 1)


def test_causal_null_needs_an_interval_within_the_smallest_effect():
    test = run_causal_test([-4, 4] * 15, noise=0.1)
    assert test["verdict"] == "inconclusive"
    assert "the interval allows an effect of 0.1" in test["reason"]
    assert run_causal_test([0], noise=0.01, control_count=99)["verdict"] == "null"


def test_causal_pass_below_the_smallest_effect_is_reported_as_small():
    small, large = (run_causal_test([effect] * 30, noise=0.01) for effect in (-0.05, -1))
    assert small["verdict"] == large["verdict"] == "beyond_controls"
    assert (small["reason"], large["reason"]) == ("the effect is small, under 0.1", None)


def test_lone_interval_covers_the_true_effect_with_few_controls():
    random, is_covered = np.random.default_rng(0), []
    for _ in range(400):
        sums = random.normal(0, 0.3, (1, 10, 1)) * (np.arange(10) > 0)[:, None] + random.normal(
            0, 0.5, (1, 10, 12)
        )
        low, high = Measurements(sums, np.ones(sums.shape), -1).compute_interval(random)
        is_covered.append(low < 0 < high)
    assert 0.93 < np.mean(is_covered) < 0.995


def test_inconclusive_test_estimates_the_prompts_that_give_a_null():
    def run_with_prompts(repeat_count):
        sums = np.zeros((1, 40, 20 * repeat_count))
        sums[0, 0] = np.tile([-0.5, 0.5], 10 * repeat_count)
        return decide_tests([Measurements(sums, np.ones(sums.shape), -1)], 0.05, np.random.default_rng(0))[0]

    assert "about 120 prompts in place of 20" in run_with_prompts(1)["reason"]
    assert [run_with_prompts(count)["verdict"] for count in (4, 6)] == ["inconclusive", "null"]


@pytest.fixture(scope="module")
def plan(lens):
    texts = list(dict.fromkeys(text[:24] for text in documents(120, "abcdefghstuvwxyz", seed=2)))
    settings = PlannedTestConfig(features=1, steering_prompts=10, doses=(0.01,))
    return make_plan(lens, range(256), {"x": texts[:60]}, {"x": texts[60:]}, settings)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("score", "verdict", "reason"),
    [(None, "inconclusive", "no score"), (5, "inconclusive", "outside the scale"), (3, "null", "")],
)
def test_causal_null_requires_unsaturated_scores(lens, plan, score, verdict, reason):
    (verdicts,) = make_judges(JudgeConfig(), function=lambda _, responses: [score] * len(responses))
    (ablation, steering), _ = run_plan(
        lens,
        dataclasses.replace(plan, readout=Readout("judge"), judge={"identity": "constant", "length": 2}),
        verdicts,
    )
    assert steering["verdict"] == verdict
    assert reason in (steering["reason"] or "")
    assert ablation["verdict"] == ("inconclusive" if score is None else "null")


@pytest.mark.slow
def test_causal_steering_at_dose_zero_is_inconclusive(lens, plan):
    settings = dataclasses.replace(plan.settings, doses=(100.0,), kl_budget=1e-9)
    (_, steering), _ = run_plan(lens, dataclasses.replace(plan, settings=settings))
    assert (steering["verdict"], set(steering["doses"])) == ("inconclusive", {0})
    assert "test.kl_budget" in steering["reason"]


def test_plan_stores_smallest_effect_only_when_set(plan):
    assert "smallest_effect" not in plan.to_json()["settings"]
    changed = dataclasses.replace(plan, settings=dataclasses.replace(plan.settings, smallest_effect=0.3))
    assert (plan.smallest_effect, changed.smallest_effect) == (0.1, 0.3)
    assert changed.hash != plan.hash


@pytest.mark.parametrize("sign", [1, -1])
def test_scan_effect_against_the_planned_sign_is_opposite_sign(sign):
    changes = np.random.default_rng(0).normal(0, 0.1, (2, 40, 16))
    changes[1, 0] -= 2 * sign
    report = run_scan(changes, sign=sign)
    assert [test["verdict"] for test in report["tests"]] == ["null", "opposite_sign"]
    assert report["late_layers"]["verdict"] == "opposite_sign"


def test_scan_null_needs_an_interval_within_the_smallest_effect_in_both_directions():
    changes = np.repeat(np.append(-0.7, np.linspace(-1, 1, 39))[None, :, None], 16, axis=2)
    assert run_scan(changes * 0.5, smallest_effect=0.3)["tests"][0]["verdict"] == "inconclusive"
    changes[0, 1:] *= 0.1
    changes[0, 1:4] = -1
    assert run_scan(changes)["tests"][0]["verdict"] == "inconclusive"


@pytest.mark.parametrize(("prompt_count", "verdict"), [(16, "null"), (3, "inconclusive")])
def test_scan_with_no_change_is_null_given_enough_prompts(prompt_count, verdict):
    report = run_scan(np.zeros((2, 40, prompt_count)))
    assert {test["verdict"] for test in [*report["tests"], report["late_layers"]]} == {verdict}


@pytest.mark.parametrize("missing_members", [slice(0, 1), slice(1, None)])
def test_scan_without_scores_for_the_group_or_its_controls_is_inconclusive(missing_members):
    changes = np.full((1, 40, 16), -1.0)
    changes[0, missing_members] = np.nan
    (test,) = run_scan(changes)["tests"]
    assert test["verdict"] == "inconclusive"
    assert "no score" in test["reason"]


def test_scan_finds_a_planted_effect_among_tied_integer_scores():
    rng, shape = np.random.default_rng(0), (200, 36, 40)
    # Each of the 32 scores behind an effect moves by one point with probability 0.001.
    effects = rng.binomial(32, 0.001, shape) * rng.choice([-1, 1], shape) / 32
    assert (stats.compute_maximum_p(stats.standardise_effects(effects)) <= 0.05).any(1).mean() <= 0.08
    effects[:, 0, 0] += 4
    assert (stats.compute_maximum_p(stats.standardise_effects(effects))[:, 0] <= 0.05).all()
