"""End-to-end runs: a quick one of `harvest`, and every command in both dtypes on any machine."""

import json

import numpy as np
import pytest
from tiny import documents, results, run, write_weights
from transformers import LlamaConfig

DTYPES = ("float32", "bfloat16")
ONE_DEVICE = {"mesh.data": 1, "mesh.model": 1}


def test_harvest_writes_activations_for_each_layer(text_keys, tmp_path):
    files = run("harvest", text_keys, tmp_path)["activations"]
    assert {file["layer"] for file in files} == {0, 1}
    for file in files:
        activations = np.load(file["path"])
        assert activations.shape == (file["tokens"], 32)
        assert np.isfinite(activations).all()
        assert activations.any()
    assert (tmp_path / "report.html").exists()


@pytest.fixture
def run_in_both_dtypes(tmp_path):
    def run_command(command, keys):
        return [run(command, {**keys, "model.dtype": dtype}, tmp_path / dtype) for dtype in DTYPES]

    return run_command


def assert_dtypes_agree(reports, get_values, **tolerance):
    """The values must be close, and not identical, which would mean that model.dtype was ignored."""
    expected, actual = (np.array(get_values(report), float) for report in reports)
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(actual, expected, **tolerance)
    assert not np.array_equal(actual, expected)


def get_effects(report):
    return [test["effect"] for test in report["tests"]]


@pytest.fixture(scope="module")
def layer_keys(study_keys):
    return {**study_keys, "layer": 1}


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    """Prompts, and labelled texts in which a final z marks the concept."""
    directory, texts = tmp_path_factory.mktemp("inputs"), documents(80, "abcdefghstuvwxy", seed=3)
    rows = (f"{text[:12]}{'yz'[index % 2]}\t{index % 2}\n" for index, text in enumerate(texts))
    (directory / "concept.tsv").write_text("text\tlabel\n" + "".join(rows))
    (directory / "prompts.txt").write_text("\n".join(f"{text[:11]}." for text in texts))
    return directory


@pytest.fixture(scope="module")
def judge_keys(tmp_path_factory):
    """A local judge with grouped attention heads, which gives most of its probability to the digits."""
    rng = np.random.default_rng(0)
    is_digit = np.isin(np.arange(257), np.arange(ord("1"), ord("6")) - ord("!"))

    def sample_weights(name, shape):
        weights = rng.standard_normal(shape) * (1 if "embed" in name else 0.1) + ("norm" in name)
        # Coordinate 0 of the residual stream is large at every token, and raises the digits' logits.
        if "embed" in name or "lm_head" in name:
            weights[:, 0] = 6 if "embed" in name else 2 * is_digit
        return weights

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = LlamaConfig(**sizes, num_hidden_layers=1, vocab_size=257, max_position_embeddings=512)
    directory = write_weights(tmp_path_factory.mktemp("judge"), config, sample_weights)
    return {"judge.model": directory, "judge.rubric": "cheer", "judge.reworded_rows": 0}


@pytest.mark.slow
def test_harvest_agrees_across_dtypes(run_in_both_dtypes, text_keys):
    reports = run_in_both_dtypes("harvest", text_keys)
    assert_dtypes_agree(reports, lambda report: np.load(report["activations"][-1]["path"]), atol=0.1)


@pytest.mark.slow
def test_evaluate_agrees_across_dtypes(run_in_both_dtypes, text_run):
    reports = run_in_both_dtypes("evaluate", {"saes": text_run, **ONE_DEVICE})
    assert_dtypes_agree(reports, lambda report: [sae["fvu"] for sae in report["saes"]], rtol=0.02)
    assert_dtypes_agree(reports, lambda report: [sae["delta_ce"] for sae in report["saes"]], atol=0.02)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_plan_needs_less_memory_for_a_bfloat16_model(run_in_both_dtypes, text_keys):
    reports = run_in_both_dtypes("plan", {**text_keys, "target": "cpu", "sae.layers": 0})
    float32, bfloat16 = (report["memory"]["training"]["model"] for report in reports)
    assert bfloat16 == pytest.approx(float32 / 2, rel=0.05)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_language_study_trains_in_bfloat16_as_in_float32(
    text_keys, study_keys, study_model, pairs_file, tmp_path
):
    """`study_keys` has the same training run in float32, and test_studies.py the whole study."""
    keys = {**text_keys, "model.name": study_model, "model.dtype": "bfloat16", "pairs": pairs_file}
    keys |= {"sae.width": 256, "sae.k": 24, "sae.seed": 0, "data.context": 32, "eval.tokens": 2000}
    keys |= {"test.features": 5, "test.prompts": 40, "test.steering_prompts": 2, "test.doses": 0.125}
    study = run("language_study", keys, tmp_path)
    assert study["not_run"] == {}
    reports = [results(study_keys["saes"]), study["train"]]
    assert_dtypes_agree(reports, lambda report: [sae["fvu"] for sae in report["saes"]], atol=0.005)


@pytest.mark.slow
def test_cross_lingual_agrees_across_dtypes(run_in_both_dtypes, study_keys, pairs_file):
    reports = run_in_both_dtypes("cross_lingual", {**study_keys, "pairs": pairs_file})
    assert_dtypes_agree(reports, lambda report: [row["interval"] for row in report["layers"]], atol=0.03)


@pytest.mark.slow
def test_find_agrees_across_dtypes(run_in_both_dtypes, layer_keys, input_directory):
    reports = run_in_both_dtypes("find", {**layer_keys, "concept": input_directory / "concept.tsv"})
    assert all(report["features"][0]["held_out_auc"] > 0.95 for report in reports)
    assert_dtypes_agree(reports, lambda report: [row["score"] for row in report["features"]], atol=0.05)


@pytest.mark.slow
def test_browse_agrees_across_dtypes(run_in_both_dtypes, layer_keys):
    reports = run_in_both_dtypes("browse", {**layer_keys, "features": "(3,9,27)"})
    assert_dtypes_agree(reports, lambda report: [row["maximum"] for row in report["features"]], rtol=0.03)


@pytest.mark.slow
def test_steer_agrees_across_dtypes(run_in_both_dtypes, layer_keys, input_directory):
    keys = {**layer_keys, "feature": 9, "prompts": input_directory / "prompts.txt", "doses": 8, "length": 2}
    reports = run_in_both_dtypes("steer", keys)
    assert_dtypes_agree(reports, lambda report: report["held_out_maximum"], rtol=0.03)
    float32, bfloat16 = (np.array([row["text"] for row in report["generations"]]) for report in reports)
    assert np.mean(float32 == bfloat16) > 0.9
    assert np.mean(bfloat16[::2] != bfloat16[1::2]) > 0.5


@pytest.mark.slow
@pytest.mark.parametrize("has_judge", [False, True])
def test_causal_test_agrees_across_dtypes(
    run_in_both_dtypes, layer_keys, input_directory, judge_keys, has_judge
):
    keys = {**layer_keys, "features": 9, "prompts": input_directory / "prompts.txt", "length": 2}
    keys |= {"test.fires_on": 5, "test.steering_prompts": 4, "test.doses": 2, "test.kl_budget": 99}
    reports = run_in_both_dtypes("causal_test", keys | judge_keys if has_judge else keys)
    assert_dtypes_agree(reports, get_effects, atol=5e-4 if has_judge else 0.02)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_layer_scan_with_a_local_judge_agrees_across_dtypes(
    run_in_both_dtypes, layer_keys, input_directory, judge_keys
):
    keys = {"concept": input_directory / "concept.tsv", "prompts": input_directory / "prompts.txt"}
    keys |= {"scan.prompts": 4, "scan.length": 2, "scan.controls": 19, "scan.groupings": "cluster"}
    reports = run_in_both_dtypes("layer_scan", layer_keys | keys | judge_keys)
    assert [report["calibration"]["missing"] for report in reports] == [0, 0]
    assert_dtypes_agree(reports, lambda report: report["unsteered_score"], atol=0.005)
    assert_dtypes_agree(reports, get_effects, atol=5e-4)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_control_agrees_across_dtypes(run_in_both_dtypes, study_model, input_directory, tmp_path):
    pairs = (
        {"source": f"s{text[:5]}\n", "target": f"t{text[:5]}\n", "answer": "x", "foil": "y"}
        for text in documents(16, "abcdefgh")
    )
    (tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    keys = {"task.pairs": tmp_path / "pairs.jsonl", "task.off_target": input_directory / "prompts.txt"}
    # The constrained form adds the forward-mode pass to the patched and the backward ones.
    keys |= {"selectors": "driver_omp", "fit.constrained": True, "fit.budget": 2, "axes.random_supports": 0}
    reports = run_in_both_dtypes("control", {"model.name": study_model, **keys})
    assert_dtypes_agree(reports, lambda report: report["selectors"]["driver_omp"]["reachability"], atol=0.05)
