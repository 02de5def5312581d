"""Compare each SAE file format with its library's formulas in float64."""

import json
import shutil
import types

import huggingface_hub
import jax
import numpy as np
import pytest
import safetensors.numpy
from tiny import arguments, dense_codes, dense_fvu, documents, run, write_weights
from transformers import LlamaConfig

import sae_jax
from sae_jax import cli
from sae_jax.control.additions import Additions, TermBuilder
from sae_jax.control.sweep import Sweep
from sae_jax.errors import UserError
from sae_jax.models.hooks import Component, Rewrite
from sae_jax.probing.fit import TEST_TEXT
from sae_jax.probing.lens import FeatureId, Lens
from sae_jax.sae.formats import directories

RNG = np.random.default_rng(0)
ENCODER, DECODER = 0.2 * RNG.standard_normal((2, 400, 32), np.float32)
B_ENC, THRESHOLD, B_DEC = (0.2 * RNG.random(size, np.float32) for size in (400, 400, 32))
X = 3 + 2 * RNG.standard_normal((50, 32), np.float32)
SAELENS_TENSORS = {"W_enc": ENCODER.T.copy(), "b_enc": B_ENC, "W_dec": DECODER, "b_dec": B_DEC}
TORCH_TENSORS = {"encoder.weight": ENCODER, "encoder.bias": B_ENC, "b_dec": B_DEC}


def write_sae(directory, name, tensors, config_name=None, config=None):
    directory.mkdir(parents=True)
    np.savez(directory / name, **tensors) if name.endswith("npz") else safetensors.numpy.save_file(
        tensors, directory / name
    )
    if config_name:
        (directory / config_name).write_text(json.dumps(config))
    return directory


def write_saelens(directory, **config):
    tensors = (
        {**SAELENS_TENSORS, "threshold": THRESHOLD}
        if config.get("architecture") == "jumprelu"
        else SAELENS_TENSORS
    )
    return write_sae(directory, "sae_weights.safetensors", tensors, "cfg.json", config)


def compute_scores(x):
    return x.astype(np.float64) @ ENCODER.T + B_ENC


def assert_sae_matches(directory, site, codes, scale=1, shift=0):
    sae = sae_jax.load_sae(directory)
    assert (sae.layer, sae.origin.component) == site
    np.testing.assert_allclose(sae.encode(X).dense(400), codes, atol=1e-4)
    np.testing.assert_allclose(
        sae.decode(sae.encode(X), X), (codes @ DECODER + B_DEC) * scale + shift, rtol=1e-3, atol=1e-3
    )


def test_gemma_scope_threshold_is_strict(tmp_path):
    directory = tmp_path / "gemma-scope-2b-pt-mlp/layer_7/width_16k/average_l0_70"
    write_sae(directory, "params.npz", {**SAELENS_TENSORS, "threshold": THRESHOLD})
    codes = np.where(compute_scores(X) > THRESHOLD, compute_scores(X), 0)
    assert (codes > 0).sum(1).max() > 128
    assert_sae_matches(tmp_path, (7, "mlp_out"), codes)
    assert sae_jax.load_sae(directory).origin.model == "google/gemma-2-2b"

    tied_tensors = {**SAELENS_TENSORS, "b_dec": 0 * B_DEC, "threshold": B_ENC}
    assert (
        not sae_jax.load_sae(write_sae(tmp_path / "tie", "params.npz", tied_tensors))
        .encode(np.zeros((1, 32)))
        .values.any()
    )


def test_llm_jp_normalises_inputs_and_uses_one_based_layers(tmp_path):
    tensors, norms = (
        {**TORCH_TENSORS, "decoder.weight": DECODER.T.copy()},
        np.linalg.norm(X, axis=1, keepdims=True),
    )
    directory = write_sae(
        tmp_path / "layer12/n400_k5/lr0.001", "model.safetensors", tensors, "config.json", {"k": 5}
    )
    assert_sae_matches(
        directory, (11, "resid_post"), dense_codes(compute_scores(X / norms - B_DEC), 5), norms
    )
    with pytest.raises(UserError, match="needs the activations"):
        (sae := sae_jax.load_sae(directory)).decode(sae.encode(X))


def test_legacy_saelens_topk_and_resid_pre(tmp_path):
    legacy_config = {
        "architecture": "standard",
        "activation_fn_str": "topk",
        "activation_fn_kwargs": {"k": 5},
    }
    centred = {"model_from_pretrained_kwargs": {"center_writing_weights": True}}
    directory = write_saelens(
        tmp_path / "a", **legacy_config, **centred, hook_point="blocks.3.hook_resid_pre"
    )
    mean = X.mean(1, keepdims=True)
    assert_sae_matches(
        directory, (2, "resid_post"), dense_codes(compute_scores(X - mean - B_DEC), 5), shift=mean
    )


def test_sparsify_layer_from_directory_name_or_argument(tmp_path):
    for name in ("layers.2.mlp", "renamed"):
        write_sae(
            tmp_path / name,
            "sae.safetensors",
            {**TORCH_TENSORS, "W_dec": DECODER},
            "cfg.json",
            {"k": 5, "num_latents": 0},
        )
    assert_sae_matches(tmp_path / "layers.2.mlp", (2, "mlp_out"), dense_codes(compute_scores(X - B_DEC), 5))
    assert [sae_jax.load_sae(tmp_path / "renamed", layer).layer for layer in (None, 4)] == [None, 4]


@pytest.mark.parametrize(
    ("config", "expected_message"),
    [
        ({"architecture": "gated"}, 'architecture = "gated" is not supported'),
        ({"hook_name": "blocks.0.attn.hook_z"}, "hook_z is not supported"),
        ({"normalize_activations": "covariance_whitening"}, "covariance_whitening"),
        ({"normalize_activations": "expected_average_only_in"}, "needs a scale"),
        ({"activation_fn_str": "tanh-relu"}, "tanh-relu is not supported"),
        ({"architecture": "topk", "k": 401}, "k is 401"),
    ],
)
def test_unsupported_config_is_rejected(tmp_path, config, expected_message):
    with pytest.raises(UserError, match=expected_message):
        sae_jax.load_sae(write_saelens(tmp_path / "sae", **config))


def test_unspecified_centring_is_rejected(tmp_path):
    sae = sae_jax.load_sae(
        write_saelens(tmp_path / "sae", model_name="gpt2-small", hook_point="blocks.8.hook_resid_pre")
    )
    with pytest.raises(UserError, match="centred"):
        sae.check_model(32, "gpt2")


def test_hub_downloads_only_requested_layer(tmp_path, monkeypatch):
    for layer in (1, 10):
        write_sae(
            tmp_path / f"layer_{layer}/width_16k/average_l0_9",
            "params.npz",
            {**SAELENS_TENSORS, "threshold": THRESHOLD},
        )
    downloaded_subdirectories = []

    def download(repository, name, subfolder, revision):
        downloaded_subdirectories.append(subfolder)
        return tmp_path / subfolder / name

    paths = [str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*.npz")]
    repository_files = [huggingface_hub.hf_api.RepoFile(path=path, size=1, oid=path) for path in paths]
    hub = {
        "list_repo_tree": lambda *_, **__: repository_files,
        "hf_hub_download": download,
        "hf_api": huggingface_hub.hf_api,
    }
    monkeypatch.setattr(directories, "huggingface_hub", types.SimpleNamespace(**hub))
    assert sae_jax.load_sae("hf://owner/saes", layer=10).layer == 10
    assert sae_jax.load_sae("hf://owner/saes/layer_1").layer == 1
    assert [directory.split("/")[0] for directory in downloaded_subdirectories] == ["layer_10", "layer_1"]


@pytest.mark.slow
@pytest.mark.parametrize("hook", ["resid_pre", "attn_out", "mlp_out", "resid_post"])
def test_normalised_jumprelu_splice_and_ablation_match_reference(lens, tmp_path, hook):
    config = {
        "architecture": "jumprelu",
        "normalize_activations": "layer_norm",
        "hook_name": f"blocks.0.hook_{hook}",
    }
    directory, model, component = (
        write_saelens(tmp_path / "sae", **config),
        lens.model,
        Component[hook.upper()],
    )
    sae, (text,) = (
        sae_jax.load_sae(directory),
        [document[:31] for document in documents(1, "abcdefgh", seed=8)],
    )
    x, (tokens,) = np.asarray(model.read(text, 0, component)), model.source.tokenise([text])
    deviation, mean = x.std(-1, ddof=1, keepdims=True) + 1e-5, x.mean(-1, keepdims=True)
    codes = compute_scores((x - mean) / deviation - B_DEC)
    codes = np.where(codes > THRESHOLD, codes, 0)

    def compute_log_probabilities(replacement):
        spliced = np.concatenate([x[:, :1], replacement[:, 1:]], axis=1).astype(np.float32)
        logits = model.logits(text, Rewrite(0, jax.tree_util.Partial(lambda new, _: new, spliced), component))
        return np.asarray(jax.nn.log_softmax(logits))[0, range(1, len(tokens)), tokens[1:]]

    (tmp_path / "text.txt").write_text(text)
    keys = {"saes": directory, "model.name": model.source.name, "model.dtype": "float32", "data.context": 32}
    keys |= {"data.held_out": tmp_path / "text.txt", "mesh.data": 2, "mesh.model": 2}
    (metrics,) = run("evaluate", keys, tmp_path / "out")["saes"]
    reconstruction = (codes @ DECODER + B_DEC) * deviation + mean
    assert metrics["l0"] == pytest.approx((codes[0, 1:] > 0).sum(1).mean())
    assert metrics["fvu"] == pytest.approx(dense_fvu(x[0, 1:], reconstruction[0, 1:]), rel=1e-3)
    assert metrics["delta_ce"] == pytest.approx(
        (compute_log_probabilities(x) - compute_log_probabilities(reconstruction)).mean(), abs=1e-3
    )

    sweep = Sweep(Lens(model, sae), [text])
    change = compute_log_probabilities(
        x - codes[..., 7, None] * deviation * DECODER[7]
    ) - compute_log_probabilities(x)
    edits = Additions(sweep, [[TermBuilder(sweep).ablate_feature(FeatureId(0, 7))]])
    assert sweep.compare_predictions(edits).log_probability.item() == pytest.approx(
        change[codes[0, 1:-1, 7] > 0].sum(), abs=1e-4
    )


@pytest.mark.slow
def test_imported_sae_runs_in_studies(lens, pairs_file, tmp_path):
    directory = write_sae(
        tmp_path / "layer_1/width_400/average_l0_9", "params.npz", {**SAELENS_TENSORS, "threshold": THRESHOLD}
    )
    (tmp_path / "text.txt").write_text("\n".join(documents(20, "abcdefgh")))
    keys = {
        "saes": directory,
        "model.name": lens.model.source.name,
        "model.dtype": "float32",
        "data.context": 32,
    }
    top_feature = run("find", {**keys, "text": "abc"}, tmp_path / "find")["features"][0]
    assert top_feature["score"] == pytest.approx(
        compute_scores(np.asarray(lens.model.read("abc", 1))[0, 1:]).max(), rel=1e-4
    )
    keys |= {"data.held_out": tmp_path / "text.txt"}
    assert len(run("browse", {**keys, "top": 3}, tmp_path / "browse")["features"]) == 3
    assert (
        run("cross_lingual", {**keys, "pairs": pairs_file}, tmp_path / "shared")["layers"][0][
            "shuffled_share"
        ]
        < 0.05
    )


@pytest.mark.slow
def test_wrong_layer_is_detected_without_probe(model, tmp_path, capsys):
    """A perfect SAE of one layer: its latents are that layer's own activations on the test text."""
    language_model = sae_jax.load_model(model, "float32")
    x = np.asarray(language_model.read(TEST_TEXT[:63], 2))[0]
    rows = x / np.linalg.norm(x, axis=1, keepdims=True)
    tensors = {
        "encoder.weight": rows,
        "encoder.bias": np.zeros(len(x), "f"),
        "W_dec": rows,
        "b_dec": 0 * B_DEC,
    }
    correct_directory = write_sae(tmp_path / "layers.2", "sae.safetensors", tensors, "cfg.json", {"k": 1})
    Lens(language_model, sae_jax.load_sae(correct_directory))
    keys = {
        "saes": shutil.copytree(correct_directory, tmp_path / "layers.0"),
        "model.name": model,
        "text": "abc",
    }
    assert cli.main(arguments("find", keys, tmp_path / "out")) == 2
    assert "fits layer 2" in capsys.readouterr().err


@pytest.mark.slow
def test_wrong_centring_is_detected(tmp_path):
    """This model's activations are its embeddings, which lie far from a mean of 0."""
    config = LlamaConfig(
        hidden_size=32, intermediate_size=1, num_attention_heads=2, num_hidden_layers=1, vocab_size=257
    )
    embedding = RNG.standard_normal((257, 32), np.float32)
    write_weights(
        tmp_path / "model", config, lambda name, shape: embedding + 3 if "embed" in name else np.zeros(shape)
    )
    rows = embedding - embedding.mean(1, keepdims=True)
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    tensors = {"W_enc": rows.T.copy(), "b_enc": np.zeros(257, "f"), "W_dec": rows, "b_dec": 0 * B_DEC}

    def build_lens(centred):
        centring_config = {"model_from_pretrained_kwargs": {"center_writing_weights": centred}}
        config = {"architecture": "topk", "k": 1, "hook_name": "blocks.0.hook_resid_post", **centring_config}
        directory = write_sae(tmp_path / str(centred), "sae_weights.safetensors", tensors, "cfg.json", config)
        return Lens(sae_jax.load_model(tmp_path / "model", "float32"), sae_jax.load_sae(directory))

    assert build_lens(True).encode(["a"]).codes[0].indices.tolist() == [ord("a") - ord("!")]
    with pytest.raises(UserError, match="fits centred activations"):
        build_lens(False)
