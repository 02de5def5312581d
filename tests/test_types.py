from unittest.mock import Mock

import numpy as np
import pytest
import scipy.sparse
from tiny import dense_fvu, documents, planted, read_held_out_indices, results, run, weights

import sae_jax
from sae_jax.features.recurrence import compute_recurring_fraction
from sae_jax.features.sparse_probing import fit_probe
from sae_jax.models.source import ModelSource

TYPES = ("batch_topk", "matryoshka", "jumprelu")


@pytest.fixture(scope="module")
def multi_type_keys(array_keys):
    return {
        **array_keys,
        "sae.type": TYPES,
        "sae.width": 128,
        "sae.k": 3,
        "train.passes": 12,
        "train.dead_after": None,
    }


@pytest.fixture(scope="module")
def multi_type_run(multi_type_keys, tmp_path_factory):
    run("train", multi_type_keys, output_directory := tmp_path_factory.mktemp("typed"))
    return output_directory


@pytest.mark.slow
@pytest.mark.parametrize("name", TYPES)
def test_each_type_recovers_planted_features_at_target_l0(multi_type_run, name):
    (x, directions), tensors = planted(9000), weights(multi_type_run)[f"layer_0_{name}"]
    (metrics,) = (entry for entry in results(multi_type_run)["saes"] if entry["type"] == name)
    x = x[read_held_out_indices(multi_type_run)]
    scores = (x - tensors["b_dec"]) @ tensors["W_enc"].astype(np.float64) + tensors["b_enc"]
    codes = np.where(scores > tensors["threshold"], scores, 0)
    assert metrics["fvu"] == pytest.approx(
        dense_fvu(x, codes @ tensors["W_dec"] + tensors["b_dec"]), rel=1e-3
    )
    assert metrics["l0"] == pytest.approx(3, rel=0.1)
    assert (codes > 0).sum(1).std() > 0
    assert np.mean((directions @ tensors["W_dec"].T).max(1) > 0.9) > 0.9
    assert (np.ptp(tensors["threshold"]) > 0) == (name == "jumprelu")


@pytest.mark.slow
def test_matryoshka_prefix_reconstructs_input(multi_type_run):
    x = planted(9000)[0][read_held_out_indices(multi_type_run)]

    def compute_prefix_fvu(name):
        sae = sae_jax.load_sae(multi_type_run / "saes" / f"layer_0_{name}")
        codes = sae.encode(x)
        return dense_fvu(
            x, np.asarray(sae.decode(codes._replace(values=codes.values * (codes.indices < 32))))
        )

    assert compute_prefix_fvu("matryoshka") < 0.7 * compute_prefix_fvu("batch_topk")


@pytest.mark.slow
def test_sharded_training_matches_single_device(multi_type_keys, tmp_path):
    keys = {
        **multi_type_keys,
        "sae.type": TYPES[1:],
        "train.tokens": 512,
        "train.passes": 1,
        "eval.tokens": 0,
    }
    run("train", keys, tmp_path / "one")
    run("train", {**keys, "mesh.data": 2, "mesh.model": 4}, tmp_path / "eight")
    for name, tensors in weights(tmp_path / "one").items():
        for key, tensor in tensors.items():
            np.testing.assert_allclose(weights(tmp_path / "eight")[name][key], tensor, rtol=1e-3, atol=1e-3)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_grid_training_matches_individual_training(text_keys, tmp_path):
    keys = {**text_keys, "sae.layers": 1, "train.dead_after": None}
    grid = {"sae.component": "resid_post,mlp_out", "sae.k": "(4,6)", "sae.seed": (0, 5)}
    report = run("train", {**keys, **grid}, tmp_path / "grid")
    assert [entry["seeds"] for entry in report["recurrence"]] == [2] * 4
    assert "Sparsity against fidelity" in (tmp_path / "grid/report.html").read_text()
    single_metrics = run(
        "train", {**keys, "sae.component": "mlp_out", "sae.k": 6, "sae.seed": 5}, tmp_path / "alone"
    )["saes"][0]
    assert report["saes"][-1]["name"] == "layer_1_mlp_out_k6_seed5"
    assert report["saes"][-1]["delta_ce"] == pytest.approx(single_metrics["delta_ce"], abs=1e-5)
    for key, tensor in weights(tmp_path / "alone")["layer_1"].items():
        np.testing.assert_allclose(
            weights(tmp_path / "grid")["layer_1_mlp_out_k6_seed5"][key], tensor, atol=1e-5
        )


def test_recurrence_matches_planted_fraction():
    first, noise = np.random.default_rng(0).standard_normal((2, 2000, 64))
    assert (
        compute_recurring_fraction(first, np.vstack([noise[:1400], 3 * first[:600][::-1] + noise[1400:]]))
        == 0.3
    )


def test_sparse_probe_selects_planted_column_and_is_at_chance_on_noise():
    rng = np.random.default_rng(0)
    x, positive, held_out = rng.random((2000, 500)), np.arange(2000) % 2 == 0, np.arange(2000) >= 1000
    assert fit_probe(scipy.sparse.csr_array(x), positive, held_out, 5)["accuracy"] == pytest.approx(
        0.5, abs=0.04
    )
    x[:, 7] += 0.5 * positive
    # Two unit uniform distributions offset by 0.5 have a Bayes accuracy of 0.75.
    probe = fit_probe(scipy.sparse.csr_array(x), positive, held_out, 1)
    assert probe["features"] == [7]
    assert probe["interval"][0] < 0.75 < probe["interval"][1]


@pytest.mark.slow
def test_evaluate_probes_a_concept_and_loads_the_model_once(study_keys, tmp_path, monkeypatch):
    load = Mock(side_effect=ModelSource.load)
    monkeypatch.setattr(ModelSource, "load", lambda *arguments: load(*arguments))
    rows = (
        f"{text[:20]}{' zzzz' * (n % 2)}\t{n % 2}\n"
        for n, text in enumerate(documents(120, "abcdefgh", seed=3))
    )
    (tmp_path / "concept.tsv").write_text("text\tlabel\n" + "".join(rows))
    keys = {**study_keys, "concept": tmp_path / "concept.tsv", "mesh.data": 2, "mesh.model": 1}
    for sae in run("evaluate", keys, tmp_path / "out")["saes"]:
        assert [entry["k"] for entry in sae["sparse_probing"]] == [1, 2, 5]
        assert sae["sparse_probing"][-1]["accuracy"] > 0.9
    assert load.call_count == 1


def test_model_card_omits_paths_and_gitignore_excludes_text(text_run, model):
    card = (text_run / "README.md").read_text()
    assert f"{results(text_run)['saes'][0]['fvu']:.4f}" in card
    assert str(model.parent) not in card
    assert {"token_rows/", "seen_*", "config.json"} <= set((text_run / ".gitignore").read_text().split())


@pytest.mark.slow
@pytest.mark.parametrize("command", ["train", "harvest", "evaluate"])
def test_private_files_are_appended_to_an_existing_gitignore(text_keys, text_run, corpora, tmp_path, command):
    (tmp_path / ".gitignore").write_bytes(b"notes.txt\r\nconfig.json")
    evaluate_keys = {"saes": text_run, "data.held_out": corpora[1], "mesh.data": 1, "mesh.model": 1}
    run(command, evaluate_keys if command == "evaluate" else text_keys, tmp_path)
    content = (tmp_path / ".gitignore").read_bytes()
    assert content.startswith(b"notes.txt\r\nconfig.json\ntoken_rows/\nseen_*\n")
    assert content.count(b"config.json") == 1
