"""Causal tests on a tiny model, against padded forward passes with hooks and against planted truths."""

import csv
import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from tiny import documents, run

import sae_jax
from sae_jax.commands import causal_test
from sae_jax.config.studies import PlannedTestConfig
from sae_jax.control.causal import compute_results, run_plan
from sae_jax.control.causal_test.evaluators import Ablation, Evaluator, Steering
from sae_jax.control.causal_test.steering import calibrate_doses
from sae_jax.control.causal_test.stored_plan import load_plan
from sae_jax.control.causal_test.subjects import match_gram_matrix
from sae_jax.control.plan import Readout, make_plan
from sae_jax.data.prompts import read_pairs
from sae_jax.errors import UserError
from sae_jax.models.hooks import Patch, Rewrite, Sites
from sae_jax.probing.lens import FeatureId, Lens

TEXTS = list(
    dict.fromkeys(
        text[: 8 + index % 20].strip()
        for index, text in enumerate(documents(160, "abcdefghstuvwxyz", seed=2))
    )
)
SELECTION, PROMPTS = {"x": TEXTS[:80]}, {"x": TEXTS[80:]}
ABLATION_ONLY = PlannedTestConfig(steering_prompts=0)


@pytest.fixture(scope="module")
def keys(study_keys, pairs_file):
    overrides = {
        "test.features": 10,
        "test.prompts": 80,
        "test.firing_prompts": 12,
        "test.steering_prompts": 4,
    }
    return {**study_keys, "layer": 1, "pairs": pairs_file, **overrides}


@pytest.fixture(scope="module")
def plan(lens):
    return make_plan(lens, range(256), SELECTION, PROMPTS, PlannedTestConfig(features=5, kl_budget=0.01))


@pytest.fixture(scope="module")
def frequent_features(lens):
    return np.argsort(-(lens.encode(TEXTS).pool_codes(0) > 0).sum(0), kind="stable").tolist()


def compute_log_probabilities(lens, texts, *edits):
    """Return log-probabilities from one padded forward pass, the target tokens, and the text mask."""
    tokens, token_mask = map(np.asarray, lens.model.tokens(texts))
    text_mask = token_mask & (tokens != lens.model.source.bos)
    log_probabilities = np.asarray(jax.nn.log_softmax(lens.model.logits(texts, *edits)))
    return log_probabilities[:, :-1], tokens[:, 1:], text_mask[:, :-1]


def compute_text_log_probabilities(lens, texts, *edits):
    log_probabilities, targets, text_mask = compute_log_probabilities(lens, texts, *edits)
    return np.take_along_axis(log_probabilities, targets[..., None], -1)[..., 0] * text_mask


def write_answers(path, rows):
    path.write_text(
        "".join(json.dumps(dict(zip(("prompt", "answer", "foil"), row, strict=True))) + "\n" for row in rows)
    )
    return path


@pytest.mark.parametrize("reconstruct", [False, True])
def test_same_position_ablation_matches_reference_pass(lens, plan, reconstruct):
    texts, sae, rows = PROMPTS["x"], lens.saes[0], lens.get_decoder_rows(0)
    settings = dataclasses.replace(plan.settings, reconstruct=reconstruct)
    evaluator = Evaluator(lens, dataclasses.replace(plan, settings=settings), texts)
    x, (tokens, _) = lens.model.read(texts, 1), lens.model.tokens(texts)
    is_text = (tokens != lens.model.source.bos)[..., None]
    codes, base = (
        sae.encode(x).dense(sae.latent_count) * is_text,
        sae.decode(sae.encode(x)) if reconstruct else x,
    )
    for feature, row in [(0, 0), (5, 5), (77, 200)]:
        prompts = evaluator.select_prompts(features := [FeatureId(0, feature)])
        np.testing.assert_array_equal(prompts, np.flatnonzero(codes[:, :-1, feature].any(1))[:50])
        (changes,), (counts,) = evaluator.measure_ablations([Ablation(features, rows[[row]], prompts)])
        edited = base - codes[..., feature, None] * rows[row][None, None]
        hook = Rewrite(1, jax.tree_util.Partial(jnp.where, is_text, edited))
        expected = compute_text_log_probabilities(lens, texts, hook) - compute_text_log_probabilities(
            lens, texts
        )
        assert np.abs(expected).max() > 1e-2
        np.testing.assert_array_equal(np.flatnonzero(counts), prompts)
        np.testing.assert_allclose(changes, expected.sum(1) * counts, atol=2e-4)


def test_group_across_layers_equals_ablation_hooks(lens, study_keys, frequent_features):
    api_lens = sae_jax.Lens(lens.model, sae_jax.load_sae(study_keys["saes"], layer=0), lens.saes[0])
    first_latent = int((api_lens.encode(TEXTS).codes[0] > 0).sum(0).argmax())
    features = [FeatureId(0, first_latent), *(FeatureId(1, latent) for latent in frequent_features[:2])]
    settings = dataclasses.replace(ABLATION_ONLY, ablate_jointly=True, firing_prompts=10)
    group_plan = make_plan(api_lens, features, SELECTION, PROMPTS, settings)
    results, rows = compute_results(api_lens, group_plan)
    rows = [row for row in rows if (row["test"], row["role"]) == ("ablation_x", "tested")]
    texts = [row["prompt"] for row in rows]
    hooks = [api_lens.get_feature(latent, sae).make_ablation_hook() for sae, latent in features]
    expected = (
        compute_text_log_probabilities(lens, texts, *hooks) - compute_text_log_probabilities(lens, texts)
    ).sum(1)
    np.testing.assert_allclose([row["effect"] for row in rows], expected, atol=2e-4)
    assert (results["design"], len(texts)) == ("group", 10)
    assert results["tests"][0]["tested_mean"] == pytest.approx(expected.mean(), abs=1e-4)


@pytest.mark.parametrize("row_count", [1, 4])
def test_control_rows_get_the_gram_matrix_of_the_group(row_count):
    random = np.random.default_rng(row_count)
    group, rows = random.standard_normal((2, row_count, 16))
    group += 3 * group[0]
    controls = match_gram_matrix(rows, group)
    np.testing.assert_allclose(controls @ controls.T, group @ group.T, rtol=1e-4)
    np.testing.assert_allclose(controls @ np.linalg.pinv(rows) @ rows, controls, atol=1e-4)


def test_steering_matches_reference_and_zero_dose_is_identity(lens, plan):
    texts, marks, row = PROMPTS["x"][:9], np.array([[70, 71, -1], [80, 81, 82]]), lens.get_decoder_rows(0)[5]
    edits = [Steering([0], amount * row[None]) for amount in (0.0, 3.0)]
    effects = Evaluator(lens, plan, texts).compare_steered_predictions(edits, np.stack([marks] * 2))
    assert np.abs(effects.marked[0]).max() < 1e-4
    before, _, text_mask = compute_log_probabilities(lens, texts)
    sites = Sites.at(lens.model.decoder.architecture, [1, 1], position=[-1, 0])
    after, _, _ = compute_log_probabilities(lens, texts, Patch(sites, np.stack([3 * row, -3 * row])[:, None]))
    np.testing.assert_allclose(
        effects.kl[1], ((np.exp(before) * (before - after)).sum(-1) * text_mask).sum(1), atol=1e-4
    )
    for index, tokens in enumerate([[70, 71], [80, 81, 82]]):
        log_ratio = np.log(np.exp(after[..., tokens]).sum(-1) / np.exp(before[..., tokens]).sum(-1))
        np.testing.assert_allclose(effects.marked[1, :, index], (log_ratio * text_mask).sum(1), atol=1e-3)


def test_calibrated_dose_is_largest_within_kl_budget(lens, plan):
    neutral, doses = Evaluator(lens, plan, plan.neutral["x"]), np.array(plan.settings.doses)
    edits = [Steering([0], subject.amounts[0][0] * subject.get_rows(lens, 0)) for subject in plan.steering]
    for edit, calibrated_dose in zip(edits, calibrate_doses(neutral, edits)[0], strict=True):
        effects = neutral.compare_steered_predictions([Steering([0], dose * edit.vectors) for dose in doses])
        assert 0 < calibrated_dose == doses[effects.compute_means(effects.kl) <= 0.01].max() < 2


def test_plan_counts_each_lone_feature_as_a_test(plan):
    assert (plan.design, plan.tests) == ("each", [("ablation", "x"), ("steering", "x")])
    for subject in plan.ablation:
        (controls,) = np.transpose(subject.controls).tolist()
        assert len(set(controls) - set(plan.features)) == len(controls) == 2 * 6 / 0.05 - 1


def test_planted_row_passes_and_ordinary_rows_stop_early(lens):
    texts = [f"{text} b" for text in TEXTS[:60]]
    answer, foil = (lens.model.source.tokenise([letter])[0][0] for letter in "cd")
    planted, ordinary = np.argsort(-lens.encode(texts).codes[0][lens.encode(texts).ids == answer - 1].sum(0))[
        :2
    ].tolist()
    unembedding, rows = (
        np.asarray((lens.model.decoder.unembedding or lens.model.decoder.embedding).weight),
        lens.get_decoder_rows(0).copy(),
    )
    rows[planted] = (direction := unembedding[answer] - unembedding[foil]) / np.linalg.norm(direction)
    sae = dataclasses.replace(lens.saes[0], weights=lens.saes[0].weights.replace(decoder=rows))
    planted_lens = Lens.create_unchecked(lens.model, [sae], lens.max_norms, None)
    readout = Readout("answer", answers=dict.fromkeys(texts, ("c", "d")))

    def test_features(sign):
        settings = dataclasses.replace(ABLATION_ONLY, ablation_sign=sign, smallest_effect=1e-4)
        parts = {"x": texts[:20]}, {"x": texts[20:]}
        return compute_results(
            planted_lens, make_plan(planted_lens, [planted, ordinary], *parts, settings, readout=readout)
        )[0]

    results = test_features(-1)
    first, second = results["feature_results"]
    assert (first["feature"], first["verdict"], first["p"]) == (planted, "beyond_controls", 2 / 80)
    assert second["verdict"] == "inconclusive"
    assert second["control_count"] < first["control_count"] == 79
    assert results["tests"][0]["verdict"] == "beyond_controls"
    assert test_features(1)["feature_results"][0]["verdict"] == "opposite_sign"


@pytest.mark.slow
def test_set_verdict_separates_causal_from_random_features(lens, plan):
    evaluator, rows = Evaluator(lens, plan, PROMPTS["x"]), lens.get_decoder_rows(0)
    edits = [
        Ablation([FeatureId(0, latent)], rows[[latent]], np.arange(len(PROMPTS["x"])))
        for latent in range(256)
    ]
    most_harmful = np.argsort(evaluator.measure_ablations(edits).sums.sum(1)).tolist()

    def compute_verdict(candidates, seed=0, **changes):
        settings = dataclasses.replace(ABLATION_ONLY, features=12, balance=1e-9, **changes)
        return run_plan(lens, make_plan(lens, candidates, SELECTION, PROMPTS, settings, seed))[0][0][
            "verdict"
        ]

    assert compute_verdict(most_harmful) == "beyond_controls"
    assert compute_verdict(most_harmful, ablation_sign=1) == "opposite_sign"
    verdicts = [
        compute_verdict(np.random.default_rng(seed).permutation(256).tolist(), seed, firing_prompts=10)
        for seed in range(8)
    ]
    assert verdicts.count("beyond_controls") <= 2


def test_underpowered_plan_or_reused_prompts_are_rejected(lens):
    with pytest.raises(UserError, match="smallest possible"):
        make_plan(lens, range(256), SELECTION, PROMPTS, PlannedTestConfig(features=1, alpha=0.001))
    with pytest.raises(UserError, match="other prompts"):
        make_plan(lens, range(256), PROMPTS, PROMPTS, PlannedTestConfig())


def test_named_feature_that_rarely_fires_is_refused_with_its_count(lens, frequent_features):
    settings, rare = dataclasses.replace(ABLATION_ONLY, fires_on=60), frequent_features[-1]
    rare_plan = make_plan(lens, [frequent_features[0], rare], SELECTION, PROMPTS, settings)
    assert (rare_plan.features, list(rare_plan.left_out)) == (frequent_features[:1], [str(rare)])
    with pytest.raises(
        UserError, match=rf"feature {rare} fires on \d+ test prompts, and test.fires_on is 60"
    ):
        make_plan(lens, [rare], SELECTION, PROMPTS, settings)


def test_plan_is_saved_first_and_rows_average_to_effects(keys, tmp_path, monkeypatch):
    def check_and_compute_results(lens, plan):
        assert dataclasses.replace(load_plan(tmp_path / "plan.json"), stored_hash=None).hash == plan.hash
        return compute_results(lens, plan)

    monkeypatch.setattr(causal_test, "compute_results", check_and_compute_results)
    report = run("causal_test", keys, tmp_path)
    assert [test["name"] for test in report["tests"]] == [
        f"{kind}_{language}" for kind in ("ablation", "steering", "movement") for language in ("aa", "bb")
    ]
    assert (report["design"], report["tests"][0]["reference_count"]) == ("set", 30)
    assert [test["name"] for test in report["matched_control_tests"]] == ["ablation_aa", "ablation_bb"]
    assert max(map(abs, report["balance"].values()), default=0) <= 0.25
    assert report["plan_hash"] in (tmp_path / "method.txt").read_text()
    assert (tmp_path / "figure_1.svg").read_bytes().startswith(b"<?xml")
    with open(tmp_path / "rows.csv", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert not [row for row in rows if row["prompt"].startswith("=")]
    for test in report["tests"][:4]:
        row_key = (test["name"], "tested", str(report["features"][0]))
        feature_rows = [row for row in rows if (row["test"], row["role"], row["feature"]) == row_key]
        mean = np.average(
            [float(row["effect"]) for row in feature_rows],
            weights=[int(row["tokens"]) for row in feature_rows],
        )
        assert mean == pytest.approx(test["by_feature"]["tested"][0])
        assert test["interval"][0] < test["effect"] < test["interval"][1]
    steering, movement = report["tests"][2], report["tests"][4]
    assert np.diag(movement["matrix"]) == pytest.approx(steering["by_feature"]["tested"], abs=1e-5)
    assert movement["by_feature"]["tested"] == pytest.approx(steering["by_feature"]["tested"], abs=1e-5)

    assert run("causal_test", keys, tmp_path) == report
    with pytest.raises(UserError, match=r"test\.alpha was 0\.05"):
        run("causal_test", {**keys, "test.alpha": 0.1}, tmp_path)


@pytest.mark.slow
def test_selection_prompts_are_excluded_from_test(keys, study_keys, pairs_file, tmp_path):
    run("cross_lingual", {**study_keys, "pairs": pairs_file, "sharing.pairs": 300}, tmp_path / "ranked")
    run(
        "causal_test",
        {**keys, "features": tmp_path / "ranked", "test.steering_prompts": 0},
        tmp_path / "test",
    )
    ranked_prompts = read_pairs(str(pairs_file), "utf-8", 300).sentences["aa"]
    tested_prompts = json.loads((tmp_path / "test/plan.json").read_text())["prompts"]["aa"]
    assert len(tested_prompts) == 80
    assert not set(tested_prompts) & set(ranked_prompts)


@pytest.mark.slow
def test_attribution_supplies_supporting_features_and_withholds_its_prompts(study_keys, tmp_path):
    rows = [(f"abc def gha bcd efg hab cde {text[:3]}.", "a", "b") for text in TEXTS[:40]]
    attributed = run(
        "attribute", {**study_keys, "prompts": write_answers(tmp_path / "a.jsonl", rows[:6])}, tmp_path / "a"
    )
    keys = {**study_keys, "prompts": write_answers(tmp_path / "b.jsonl", rows), "test.steering_prompts": 2}
    report = run("causal_test", {**keys, "features": tmp_path / "a"}, tmp_path / "b")
    supporting = [
        (row["layer"], row["feature"]) for row in attributed["features"] if row["ablation_effect"] < 0
    ]
    assert [(row["layer"], row["feature"]) for row in report["feature_results"]] == supporting[:3]
    tested_prompts = json.loads((tmp_path / "b/plan.json").read_text())["prompts"]["prompts"]
    assert len(tested_prompts) > 20
    assert not set(tested_prompts) & {text for text, _, _ in rows[:6]}
    named = run("causal_test", {**keys, "features": "{}:{}".format(*supporting[0])}, tmp_path / "named")
    assert (named["layer"], *named["features"]) == supporting[0]
    steered = run(
        "steer",
        {**study_keys, "feature": tmp_path / "a", "prompts": tmp_path / "a.jsonl", "length": 1},
        tmp_path / "s",
    )
    assert (steered["layer"], steered["feature"]) == supporting[0]


@pytest.mark.slow
def test_vector_loses_its_projection_less_the_mean_on_other_prompts(lens, study_model, tmp_path):
    vector = np.random.default_rng(0).standard_normal(32).astype(np.float32)
    np.save(tmp_path / "vector.npy", 7 * vector[None])
    (tmp_path / "prompts.txt").write_text("\n".join(TEXTS[:24]))
    keys = {
        "model.name": study_model,
        "model.dtype": "float32",
        "layer": 1,
        "prompts": tmp_path / "prompts.txt",
    }
    report = run(
        "causal_test",
        {**keys, "own.vector": tmp_path / "vector.npy", "test.steering_prompts": 2},
        tmp_path / "out",
    )
    texts = json.loads((tmp_path / "out/plan.json").read_text())["prompts"]["prompts"]
    other = lens.encode([text for text in TEXTS[:24] if text not in texts])
    unit = vector / np.linalg.norm(vector)
    mean, is_text = (
        other.activations[0][other.mask[0]].mean(0) @ unit,
        lens.model.tokens(texts)[0] != lens.model.source.bos,
    )
    hook = Rewrite(
        1, jax.tree_util.Partial(lambda x: x - ((x @ unit - mean) * is_text)[..., None] * unit[None, None])
    )
    expected = compute_text_log_probabilities(lens, texts, hook) - compute_text_log_probabilities(lens, texts)
    assert report["tests"][0]["tested_mean"] == pytest.approx(expected.sum(1).mean(), abs=1e-3)
    assert [test["kind"] for test in report["tests"]] == ["ablation", "steering"]
    np.save(tmp_path / "short.npy", vector[:5])
    with pytest.raises(UserError, match="one vector of width 32"):
        run("causal_test", {**keys, "own.vector": tmp_path / "short.npy"}, tmp_path / "short")
