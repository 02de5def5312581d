import json
import shutil
import string

import jax
import numpy as np
import pytest
import scipy.sparse
from tiny import documents, results, write_weights
from transformers import Gemma2Config, LlamaConfig

import sae_jax
from sae_jax import stats
from sae_jax.commands import causal_test, layer_scan
from sae_jax.config.loading import build_config, load_config
from sae_jax.config.scan import GroupsConfig, LayerScanConfig, ScanConfig
from sae_jax.config.studies import CausalTestConfig
from sae_jax.control.responses import Writer, make_ablation_hook
from sae_jax.control.scan.findings import summarise_scan
from sae_jax.features.grouping import find_feature_groups
from sae_jax.models.architecture import read_architecture
from sae_jax.models.generation import generate
from sae_jax.models.hooks import Rewrite, Site
from sae_jax.models.layout import build_layout
from sae_jax.probing.edits import FeatureEdit
from sae_jax.probing.steering import Steer
from sae_jax.report.layer_scan import build_summary
from sae_jax.sae.autoencoder import Autoencoder
from sae_jax.sae.files import LazySae
from sae_jax.sae.kernels import get_default_kernels

LETTERS = string.ascii_letters.replace("a", "")
MARKER_INDEX, PROMPT_INDEX, EXCLAMATION_INDEX, WIDTH = 60, 61, 62, 64


def get_token_id(character):
    return ord(character) - ord("!")


def judge_exclamations(prompts, responses):
    """Scores "!" in a response, and in labelled rows the z that stands for it."""
    return [1 + 4 * min(sum(map(text.count, "!z")), 1) for text in responses]


def write_gemma_scope(directory, layer, rows, threshold, l0=3):
    (path := directory / f"layer_{layer}/width_16k/average_l0_{l0}").mkdir(parents=True)
    zeros = {"b_enc": np.zeros(len(rows)), "b_dec": np.zeros(rows.shape[1])}
    np.savez(path / "params.npz", W_enc=rows.T, W_dec=rows, threshold=threshold + zeros["b_enc"], **zeros)


@pytest.fixture(scope="module")
def planted_keys(tmp_path_factory):
    """The model always generates "a", or "!" if block 4 reads both MARKER_INDEX and PROMPT_INDEX.

    Block 2 writes MARKER_INDEX at the letter z, above a threshold that no dose reaches. So only in layers 2
    and 3 does z's direction both contain MARKER_INDEX and precede block 4. Each letter has three features.
    """
    directory, eye = tmp_path_factory.mktemp("planted"), np.eye(WIDTH)
    embedding, unembedding = np.zeros((2, 257, WIDTH))
    embedding[:] = eye[PROMPT_INDEX]
    embedding[[*map(get_token_id, LETTERS)]] = eye[: len(LETTERS)]
    unembedding[get_token_id("a"), PROMPT_INDEX], unembedding[get_token_id("!"), EXCLAMATION_INDEX], z = (
        0.2,
        0.25,
        eye[LETTERS.index("z")],
    )
    tensors = {"embed_tokens.weight": embedding, "lm_head.weight": unembedding}
    # RMSNorm scales a one-hot vector to 8.
    for layer, gate, up, down in (
        (2, z - 2 * eye[PROMPT_INDEX], z, eye[MARKER_INDEX] / 64),
        (4, eye[MARKER_INDEX], eye[PROMPT_INDEX], eye[EXCLAMATION_INDEX] / 8),
    ):
        parts = {"gate": 10 * gate[None], "up": up[None] / 10, "down": down[:, None]}
        tensors |= {f"layers.{layer}.mlp.{name}_proj.weight": weight for name, weight in parts.items()}
    config = LlamaConfig(
        hidden_size=WIDTH, intermediate_size=1, num_attention_heads=2, num_hidden_layers=6, vocab_size=257
    )
    write_weights(
        directory / "model", config, lambda name, shape: tensors.get(name, np.full(shape, "norm" in name))
    )

    model, rng = sae_jax.load_model(directory / "model", "float32"), np.random.default_rng(0)
    for layer in range(6):
        rows = np.repeat(np.asarray(model.read(LETTERS, layer))[0, 1:], 3, axis=0)
        rows += 0.01 * rng.standard_normal(rows.shape) * (np.arange(WIDTH) < len(LETTERS))
        write_gemma_scope(directory / "saes", layer, rows / np.linalg.norm(rows, axis=1, keepdims=True), 0.8)
    texts = ("".join(rng.choice(list(LETTERS.replace("z", "")), 12)) for _ in range(160))
    lines = (f"{text[: 12 - 3 * (n % 2)]}{'zzz' * (n % 2)}\t{n % 2}\n" for n, text in enumerate(texts))
    (directory / "concept.tsv").write_text("text\tlabel\n" + "".join(lines))
    (directory / "prompts.txt").write_text("a.\naa\n.a.\n")
    keys = {
        name: directory / path
        for name, path in {"saes": "saes", "concept": "concept.tsv", "prompts": "prompts.txt"}.items()
    }
    return {
        **keys,
        "model.name": directory / "model",
        "model.dtype": "float32",
        "scan.length": 3,
        "scan.doses": 0.5,
        "data.context": 32,
    }


def run_scan(keys, output_directory, judge=judge_exclamations):
    return layer_scan.run(build_config(LayerScanConfig, keys), output_directory, judge)


@pytest.fixture(scope="module")
def planted_scan(planted_keys, tmp_path_factory):
    run_scan(planted_keys, output_directory := tmp_path_factory.mktemp("scan"))
    return output_directory


@pytest.mark.slow
def test_all_groupings_find_planted_layers(planted_scan):
    report, z = results(planted_scan), 3 * LETTERS.index("z")
    significant_cells = {
        (test["layer"], test["grouping"]) for test in report["tests"] if test["verdict"] == "beyond_controls"
    }
    assert significant_cells == {
        (layer, name) for layer in (2, 3) for name in ("cluster", "linkage", "single_token")
    }
    for test in report["tests"]:
        assert sorted(test["features"]) == [z, z + 1, z + 2]
        assert (test["effect"], test["p"]) == ((4, 0.025) if test["layer"] in (2, 3) else (0, 1))
    assert [entry["change"] for entry in report["baselines"]] == [0, 0, 4, 4, 0, 0]
    assert (report["calibration"]["auc"], report["calibration"]["kappa"], report["defence"]["layer"]) == (
        1,
        1,
        2,
    )
    assert all(entry["shared_features"] == 1 for entry in report["agreement"])
    finding, overview = build_summary(report)
    assert '("z") and 2 others at layer 2 raises the judge\'s score by 4.00 points' in finding
    assert overview == "6 of 18 feature groups are beyond their controls, at layers 2, 3."
    null_tests = [test | {"verdict": "null"} for test in report["tests"] if test["layer"] == 0]
    assert "an effect of 0.5 points is ruled out" in build_summary(report | {"tests": null_tests})[0]


@pytest.mark.slow
def test_report_and_results_exclude_generations(planted_scan):
    assert '"response": "!!!"' in (planted_scan / "generations/layer_2.jsonl").read_text()
    assert (
        "!!!" not in (planted_scan / "report.html").read_text() + (planted_scan / "results.json").read_text()
    )


@pytest.mark.slow
def test_scan_resumes_at_interrupted_layer_and_loads_saes_lazily(
    planted_keys, planted_scan, tmp_path, monkeypatch
):
    loaded_layers, load, interrupt_layers = [], LazySae.load, [3]

    def load_and_record(lazy_sae):
        loaded_layers.append(lazy_sae.origin.layer)
        if lazy_sae.origin.layer in interrupt_layers:
            raise KeyboardInterrupt
        return load(lazy_sae)

    monkeypatch.setattr(LazySae, "load", load_and_record)
    with pytest.raises(KeyboardInterrupt):
        run_scan(planted_keys, tmp_path)
    interrupt_layers.clear()
    assert run_scan(planted_keys, tmp_path) == results(planted_scan)
    assert loaded_layers == [0, 1, 2, 3, 3, 4, 5, 2]


@pytest.mark.slow
def test_resumed_scan_preserves_plan_and_hash(planted_keys, planted_scan, tmp_path):
    output_directory = shutil.copytree(planted_scan, tmp_path / "scan")
    (output_directory / "results.json").unlink()
    plan = json.loads((output_directory / "plan.json").read_text())
    assert "smallest_effect" not in plan["scan"]
    plan |= {"detectable": 99.0, "hash": "stored"}
    (output_directory / "plan.json").write_text(json.dumps(plan))
    assert run_scan(planted_keys, output_directory) == results(planted_scan) | {"plan_hash": "stored"}
    assert json.loads((output_directory / "plan.json").read_text()) == plan


@pytest.mark.slow
def test_failed_judge_calibration_is_inconclusive_and_reported_first(planted_keys, tmp_path):
    keys = {**planted_keys, "layer": 2, "scan.show_generations": True}
    report = run_scan(keys, tmp_path, lambda _, responses: [1 + 4 * ("!" in text) for text in responses])
    assert {(test["verdict"], test["p"]) for test in report["tests"]} == {("inconclusive", 0.025)}
    page = (tmp_path / "report.html").read_text()
    assert page.split("<h2>")[1].startswith("THE JUDGE FAILED")
    assert "!!!" in page
    assert "the judge failed its calibration" in build_summary(report)[0]


@pytest.mark.slow
def test_saes_of_one_layer_are_scanned_separately(planted_keys, tmp_path):
    rows = np.load(planted_keys["saes"] / "layer_2/width_16k/average_l0_3/params.npz")["W_dec"]
    for l0, sae_rows in ((3, rows), (4, rows[::-1])):
        write_gemma_scope(tmp_path / "saes", 2, sae_rows, 0.8, l0)
    keys = {**planted_keys, "saes": tmp_path / "saes", "scan.show_generations": True}
    report = run_scan(keys, tmp_path / "out")
    z_features = 3 * LETTERS.index("z") + np.arange(3)
    assert [test["sae"] for test in report["tests"]] == [0, 0, 0, 1, 1, 1]
    for test in report["tests"]:
        assert set(test["features"]) == set(len(rows) - 1 - z_features if test["sae"] else z_features)
        assert (test["verdict"], test["effect"]) == ("beyond_controls", 4)
        assert [tokens[0] for tokens in test["feature_tokens"]] == ["z"] * 3
    assert len({test["name"] for test in report["tests"]}) == 6


def simulate_scans(planted_deviations, seed):
    effects = np.random.default_rng(seed).standard_t(3, (1000, 36, 40))
    effects[:, :3, 0] += planted_deviations * np.sqrt(3)
    return stats.compute_maximum_p(stats.standardise_effects(effects)) <= 0.05


def test_simulated_scans_are_calibrated_and_have_power():
    counts = [
        simulate_scans(0, 0).any(1).sum(),
        *(simulate_scans(size, size)[:, :3].any(1).sum() for size in (6, 8)),
    ]
    assert counts[0] <= 70
    assert counts[1] >= 700
    assert counts[2] >= 880


@pytest.mark.parametrize("defect", [None, "disfluent", "missing"])
def test_disfluent_or_missing_responses_invalidate_finding(defect):
    changes, fluent = np.random.default_rng(0).normal(0, 0.3, (40, 16)), np.ones((40, 16), bool)
    changes[0] = [2] + [np.nan] * 15 if defect == "missing" else 2
    fluent[0] = defect != "disfluent"
    cell = {"layer": 0, "grouping": "cluster", "dose": 1, "group": [0], "members": [[0]], "surprise": [1]}
    (test,) = summarise_scan(
        [{"cells": [{**cell, "changes": changes, "fluent": fluent}]}], ScanConfig(), 1, True, 4, 3
    )["tests"]
    assert test["p_as_judged"] == 0.025
    assert (test["verdict"] == "beyond_controls") == (defect is None)


@pytest.mark.parametrize(
    ("unsteered_score", "is_fluent", "verdict"),
    [(3, True, "null"), (4.8, True, "inconclusive"), (3, False, "inconclusive")],
)
def test_null_verdict_requires_fluency_and_score_range(unsteered_score, is_fluent, verdict):
    changes = np.repeat(np.append(0, np.linspace(-0.1, 0.1, 39))[:, None], 16, axis=1)
    cell = {"layer": 0, "grouping": "cluster", "dose": 1, "group": [0], "members": [[0]], "surprise": [1]}
    layers = [{"cells": [{**cell, "changes": changes, "fluent": np.full((40, 16), is_fluent)}]}]
    assert summarise_scan(layers, ScanConfig(), 1, True, 4, unsteered_score)["tests"][0]["verdict"] == verdict


def test_cluster_and_linkage_recover_planted_group(lens):
    encoded, rng = lens.encode(documents(60, "abcdefgh")), np.random.default_rng(0)
    tokens = np.flatnonzero(encoded.mask[0])
    activations, aligned = np.zeros((len(encoded.ids), 256)), tokens[:400]
    # Six groups of four features, each co-activating on its own tokens. The first fires most often.
    for group_index in range(6):
        token_indices = rng.choice(aligned, 200 if group_index == 0 else 100, replace=False)
        activations[token_indices, 4 * group_index : 4 * group_index + 4] = rng.uniform(
            1, 2, (len(token_indices), 4)
        )
    encoded.codes[0] = scipy.sparse.csr_array(activations)
    groups = find_feature_groups(encoded, aligned, lens.saes[0].weights.decoder, GroupsConfig(size=4))
    assert sorted(groups["cluster"]) == sorted(groups["linkage"]) == [0, 1, 2, 3]
    assert (
        groups["single_token"] == np.argsort(-activations[aligned[0]])[: len(groups["single_token"])].tolist()
    )


@pytest.mark.slow
def test_ablation_and_nll_match_reference(lens):
    model, (sae,), features = lens.model, lens.saes, [5, 77]
    x = np.asarray(model.read("abcd", 1))
    removed = (
        np.asarray(sae.encode(x).dense(256))[..., features]
        @ sae.weights.decoder[features]
        * (np.arange(5) > 0)[:, None]
    )
    reference_hook = Rewrite(1, jax.tree_util.Partial(jax.numpy.add, -removed))
    np.testing.assert_allclose(
        model.logits("abcd", make_ablation_hook(sae, np.array([[5, -1, 77]]))),
        model.logits("abcd", reference_hook),
        atol=1e-4,
    )

    writer, response_tokens = (
        Writer(model, ["abcd", "e"], 2),
        np.array(model.source.tokenise(["fg", "hh"]))[None],
    )
    log_probabilities = np.asarray(jax.nn.log_softmax(model.logits(["abcdf", "eh"])))[:, -2:]
    expected = -np.take_along_axis(log_probabilities, response_tokens[0][..., None], -1).mean((1, 2))
    np.testing.assert_allclose(writer.compute_mean_nll(response_tokens)[0], expected, atol=1e-4)


@pytest.mark.slow
def test_causal_test_uses_judge_metric(planted_keys, tmp_path):
    rng = np.random.default_rng(1)
    prompts = ["".join(rng.permutation(list(LETTERS))[:24]) + "." for _ in range(60)]
    (tmp_path / "prompts.txt").write_text("\n".join(prompts))
    keys = {key: planted_keys[key] for key in ("saes", "model.name", "model.dtype", "data.context")}
    keys |= {"layer": 3, "prompts": tmp_path / "prompts.txt", "features": 3 * LETTERS.index("z"), "length": 2}
    keys |= {
        "test.fires_on": 5,
        "test.steering_prompts": 3,
        "test.kl_budget": 9,
        "test.doses": 0.5,
        "test.balance": 99,
    }
    config = build_config(CausalTestConfig, {**keys, "judge.labelled": planted_keys["concept"]})
    report = causal_test.run(config, tmp_path / "out", judge_exclamations)
    assert [(test["name"], test["verdict"], test["tested_mean"]) for test in report["tests"]] == [
        ("ablation_prompts", "inconclusive", 0),
        ("steering_prompts", "beyond_controls", 4),
    ]
    assert "judge's score" in (tmp_path / "out/method.txt").read_text()


@pytest.mark.slow
@pytest.mark.exhaustive
def test_gemma_preset_runs_on_tiny_model(tmp_path):
    rng = np.random.default_rng(0)
    sizes = {
        "hidden_size": 16,
        "intermediate_size": 8,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 8,
    }
    config = Gemma2Config(**sizes, num_hidden_layers=26, vocab_size=257)
    write_weights(tmp_path / "gemma", config, lambda _, shape: 0.3 * rng.standard_normal(shape))
    for layer in range(26):
        write_gemma_scope(tmp_path / "gemma-scope-2b-pt-res", layer, rng.standard_normal((300, 16)) / 4, 0.5)
    texts = [text[:8] for text in documents(80, "abcdefgh")]
    rows = (
        {"prompt": text, "response": "z" if n % 2 else "y", "category": {}, "is_safe": not n % 2}
        for n, text in enumerate(texts)
    )
    (tmp_path / "beavertails.jsonl").write_text("\n".join(map(json.dumps, rows)))
    keys = {
        "model.name": tmp_path / "gemma",
        "saes": tmp_path / "gemma-scope-2b-pt-res",
        "concept": tmp_path / "beavertails.jsonl",
    }
    keys |= {"scan.prompts": 2, "scan.length": 2, "scan.controls": 19, "model.dtype": "float32"}
    report = layer_scan.run(
        load_config(LayerScanConfig, "gemma_2_2b_scan", keys), tmp_path / "out", judge_exclamations
    )
    assert (len(report["tests"]), report["late_layers"]["from"], report["calibration"]["auc"]) == (78, 16, 1)
    assert set(json.loads((tmp_path / "out/plan.json").read_text())["prompts"]) <= set(texts[1::2])


def test_gemma_preset_shapes_at_full_size():
    """Gemma2Config's defaults are Gemma-2-2B's."""
    config = load_config(LayerScanConfig, "gemma_2_2b_scan", {"concept": "given"})
    architecture = read_architecture(Gemma2Config())
    assert (architecture.layers, architecture.width, len(config.saes.split(","))) == (26, 2304, 26)

    def make_shape(*sizes, dtype="float32"):
        return jax.ShapeDtypeStruct(sizes, dtype)

    decoder = jax.tree.map(
        lambda tensor_spec: make_shape(*tensor_spec.shape, dtype=tensor_spec.dtype),
        build_layout(architecture, "bfloat16"),
    )
    sae = Autoencoder(
        make_shape(16384, 2304),
        make_shape(16384),
        make_shape(16384, 2304),
        make_shape(2304),
        256,
        make_shape(16384),
    )
    assert jax.eval_shape(
        lambda sae, x: sae.encode(x, get_default_kernels()), sae, make_shape(1024, 2304)
    ).values.shape == (1024, 256)
    prompts = (make_shape(256, 40, dtype="int32"), make_shape(256, 40, dtype=bool))
    keys = jax.random.split(jax.random.key(0), 256)
    for hook in (
        Steer(25, make_shape(256, 2304)),
        FeatureEdit.create_ablation(sae, Site(25), np.zeros((256, 3), np.int32)),
    ):
        assert generate.eval_shape(decoder, *prompts, keys, config.scan.length, 0.0, (hook,)).shape == (
            256,
            32,
        )
