"""Compare `evaluate` with float64 reference implementations of its metrics."""

import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from etils import epath
from tiny import BOS, dense_fvu, dense_rebuild, documents, results, run, weights, write_model

import sae_jax
from sae_jax.errors import UserError
from sae_jax.models.hooks import Rewrite
from sae_jax.sae.autoencoder import Autoencoder
from sae_jax.sae.files import save_sae
from sae_jax.sae.record import Origin
from sae_jax.sae.sae import Sae

ONE_DEVICE = {"mesh.data": 1, "mesh.model": 1}
RNG = np.random.default_rng(0)
X = RNG.standard_normal((1501, 8), np.float32) + np.linspace(0, 3, 1501, dtype=np.float32)[:, None]
SAE = Autoencoder(*(0.4 * RNG.standard_normal(shape, np.float32) for shape in [(24, 8), 24, (24, 8), 8]), k=3)
SAE = SAE.replace(encoder_bias=SAE.encoder_bias - np.float32(100) * (np.arange(24) < 5))


def evaluate_sae(directory, sae, x, max_norm=None, **keys):
    directory.mkdir(exist_ok=True)
    np.save(directory / "x.npy", x)
    save_sae(Sae(sae, Origin(max_norm=max_norm), None), epath.Path(directory / "sae"))
    keys = {"saes": directory / "sae", "data.held_out": directory / "x.npy", **ONE_DEVICE, **keys}
    return run("evaluate", keys, directory / "out")["saes"][0]


def compute_expected_metrics(x):
    tensors = {
        "W_enc": SAE.encoder.T,
        "b_enc": SAE.encoder_bias,
        "W_dec": SAE.decoder,
        "b_dec": SAE.decoder_bias,
    }
    codes, reconstruction = dense_rebuild(tensors, x, 3)
    active_mask = codes > 0
    return {
        "fvu": dense_fvu(x, reconstruction),
        "l0": active_mask.sum(1).mean(),
        "dead_share": 1 - active_mask.any(0).mean(),
        "tokens": len(x),
    }


def select_metrics(metrics, keys=("fvu", "l0", "dead_share", "tokens")):
    return {key: metrics[key] for key in keys}


@pytest.mark.parametrize(
    ("chunk_token_count", "max_score_count", "mesh"),
    [(128, None, (1, 1)), (1024, None, (1, 1)), (1024, 24 * 100, (1, 1)), (128, 6 * 100, (2, 4))],
)
def test_metrics_are_invariant_to_batch_size_and_mesh(
    tmp_path, override_execution, chunk_token_count, max_score_count, mesh
):
    override_execution(chunk_token_count=chunk_token_count, max_score_count=max_score_count)
    metrics = evaluate_sae(tmp_path, SAE, X, **dict(zip(ONE_DEVICE, mesh, strict=True)))
    assert select_metrics(metrics) == pytest.approx(compute_expected_metrics(X), rel=1e-5)
    assert metrics["dead_share"] >= 5 / 24
    assert metrics["delta_ce"] is None
    assert "needs the model" in metrics["null_reasons"]["delta_ce"]


def test_mean_predictor_has_unit_fvu(tmp_path):
    mean = SAE.replace(decoder=0 * SAE.decoder, decoder_bias=X.mean(0))
    assert evaluate_sae(tmp_path, mean, X)["fvu"] == pytest.approx(1, abs=1e-5)


def test_fvu_is_shift_invariant(tmp_path):
    shifted = evaluate_sae(tmp_path, SAE.replace(decoder_bias=SAE.decoder_bias + 3000), X + 3000)
    assert shifted["fvu"] == pytest.approx(compute_expected_metrics(X)["fvu"], rel=1e-3)


@pytest.mark.parametrize("max_norm", [None, 50.0])
def test_outlier_rows_are_dropped_and_counted(tmp_path, max_norm):
    metrics = evaluate_sae(tmp_path, SAE, np.insert(X, [0, 700, 700, 1501], 1e30, axis=0), max_norm)
    assert select_metrics(metrics) == pytest.approx(compute_expected_metrics(X), rel=1e-5)
    assert metrics["outlier_tokens"] == 4


def test_losses_match_reference_splice(model, text_run):
    language_model, reported = sae_jax.load_model(model, "float32"), results(text_run)["saes"][1]
    tensors, corpus_results = weights(text_run)["layer_1"], []
    for index, corpus in enumerate(["en.jsonl", "xx.txt"]):
        flat_tokens = np.fromfile(text_run / "token_rows" / f"held_out_{index}.bin", "<i4")
        tokens = np.pad(flat_tokens, (0, -len(flat_tokens) % 16), constant_values=BOS).reshape(-1, 16)
        embedded_stream, text_mask = language_model.decoder.embed(jnp.asarray(tokens)), tokens != BOS
        x = np.asarray(language_model.decoder.run(embedded_stream, (), stop=2)[0].hidden)
        reconstruction = dense_rebuild(tensors, x, 4)[1]
        loss_mask, predictions = text_mask[:, :-1] & text_mask[:, 1:], []
        for replacement in (x, reconstruction, 0 * x):
            edit = Rewrite(
                1, jax.tree_util.Partial(jnp.where, text_mask[..., None], replacement.astype(np.float32))
            )
            logits = language_model.decoder.compute_logits(
                language_model.decoder.run(embedded_stream, (edit,))[0].hidden
            )
            predictions.append(np.asarray(jax.nn.log_softmax(logits), np.float64)[:, :-1][loss_mask])
        clean, spliced, zeroed = (-p[np.arange(len(p)), tokens[:, 1:][loss_mask]].mean() for p in predictions)
        kl = (np.exp(predictions[0]) * (predictions[0] - predictions[1])).sum(1).mean()
        expected = {"ce_clean": clean, "delta_ce": spliced - clean, "ce_zero_ablated": zeroed, "kl": kl}
        expected |= {"fvu": dense_fvu(x[text_mask], reconstruction[text_mask]), "tokens": text_mask.sum()}
        assert select_metrics(reported["corpora"][corpus], expected) == pytest.approx(expected, abs=1e-4)
        corpus_results.append((x[text_mask], reconstruction[text_mask], kl, loss_mask.sum()))
    x, reconstruction, kls, counts = zip(*corpus_results, strict=True)
    assert reported["fvu"] == pytest.approx(
        dense_fvu(np.concatenate(x), np.concatenate(reconstruction)), abs=1e-5
    )
    assert reported["kl"] == pytest.approx(np.average(kls, weights=counts), abs=1e-5)


def test_evaluate_matches_train_metrics(text_run, tmp_path):
    evaluated_saes = run(
        "evaluate", {"saes": text_run, "layer": 1, "model.dtype": "float32", **ONE_DEVICE}, tmp_path
    )["saes"]
    keys = ("layer", "fvu", "l0", "dead_share", "delta_ce", "kl", "tokens")
    assert [select_metrics(sae, keys) for sae in evaluated_saes] == [
        pytest.approx(select_metrics(results(text_run)["saes"][1], keys), abs=1e-5)
    ]


@pytest.mark.slow
def test_copied_sae_excludes_training_documents(text_run, trained_lines, tmp_path):
    shutil.copytree(text_run / "saes" / "layer_0", tmp_path / "copy")
    unseen_texts = documents(5, "abcdefgh", seed=1)
    mixed_texts = trained_lines + unseen_texts
    (tmp_path / "mixed.txt").write_text("\n".join(mixed_texts))
    report = run(
        "evaluate",
        {"saes": tmp_path / "copy", "data.held_out": tmp_path / "mixed.txt", **ONE_DEVICE},
        tmp_path / "out",
    )
    assert report["overlap_dropped"] == len(trained_lines) > 10
    assert report["saes"][0]["tokens"] == sum(map(len, unseen_texts))


def test_model_mismatch_is_detected(text_run, tmp_path):
    keys = {"saes": text_run, "model.name": write_model(tmp_path / "other", seed=1), **ONE_DEVICE}
    with pytest.raises(UserError, match="reference codes"):
        run("evaluate", keys, tmp_path / "out")


def test_layer_mismatch_is_detected(text_run, corpora, tmp_path):
    directory = shutil.copytree(text_run / "saes" / "layer_0", tmp_path / "sae")
    keys = {"saes": directory, "data.held_out": corpora[0], "eval.tokens": 100, **ONE_DEVICE}
    for name, old, new, expected_message in [
        ("cfg.json", "blocks.0", "blocks.1", "was trained on layer 0"),
        ("sae_jax.json", '"layer": 0', '"layer": 1', "reference codes"),
    ]:
        (directory / name).write_text((directory / name).read_text().replace(old, new))
        with pytest.raises(UserError, match=expected_message):
            run("evaluate", keys, tmp_path / "out")


@pytest.mark.slow
def test_probe_accepts_bfloat16_model(text_run, tmp_path):
    bfloat16_metrics = run("evaluate", {"saes": text_run, "model.dtype": "bfloat16", **ONE_DEVICE}, tmp_path)[
        "saes"
    ][0]
    assert bfloat16_metrics["fvu"] == pytest.approx(results(text_run)["saes"][0]["fvu"], abs=0.01)


def test_config_and_record_mismatch_is_rejected(text_run, tmp_path):
    directory = shutil.copytree(text_run / "saes" / "layer_0", tmp_path / "sae")
    (directory / "cfg.json").write_text((directory / "cfg.json").read_text().replace("resid_post", "mlp_out"))
    with pytest.raises(UserError, match=r"says layer 0 \(mlp_out\)"):
        sae_jax.load_sae(directory)
