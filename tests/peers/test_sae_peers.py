"""Compare metrics with SAELens, ablations with PyTorch hooks, and gradients with sparsify."""

import jax
import numpy as np
import pytest
import saelens_parity
import sparsify
import steppers
import torch
from baselines import attribution
from tiny import documents, run

from sae_jax.config.schema import DataConfig
from sae_jax.data.corpora import parse_corpora
from sae_jax.data.documents import read_documents
from sae_jax.sae.autoencoder_type import AutoencoderType
from sae_jax.sae.gradients import Objective, TokenBatch
from sae_jax.sae.kernels import get_default_kernels
from sae_jax.sae.parameters import Parameters
from sae_jax.sae.types import TopK

pytestmark = pytest.mark.peers


@pytest.fixture(scope="module")
def real_run(tmp_path_factory):
    tmp_path = tmp_path_factory.mktemp("distilgpt2")
    (tmp_path / "text.txt").write_text("\n".join(documents(300, "etaoinshr")))
    keys = {"model.name": "distilbert/distilgpt2", "data.train": tmp_path / "text.txt", "data.context": 32}
    keys |= {
        "sae.width": 512,
        "sae.layers": 1,
        "train.tokens": 2048,
        "eval.tokens": 256,
        "mesh.data": 1,
        "mesh.model": 1,
        "model.dtype": "float32",
    }
    run("train", keys, tmp_path / "run")
    return tmp_path / "run"


def test_metrics_match_saelens(real_run):
    metrics_by_library = saelens_parity.compare(real_run, 256)
    assert metrics_by_library["sae-jax"] == pytest.approx(metrics_by_library["SAELens"], abs=1e-3)


def test_attribution_matches_pytorch_ablation_of_every_feature(real_run, tmp_path):
    keys = {"saes": real_run, "prompt": "The war lasted from 1914 to", "answer": "1918", "foil": "1910"}
    results = run("attribute", {**keys, "top": 10, "eval.tokens": 0}, tmp_path)
    assert attribution.attribute(keys, tmp_path) < 1e-3
    assert abs(results["features"][0]["ablation_effect"]) > 0.1


def test_loss_and_gradients_match_sparsify():
    torch.manual_seed(0)
    reference, x = (
        sparsify.SparseCoder(16, sparsify.SparseCoderConfig(num_latents=64, k=5)),
        torch.randn(50, 16),
    )
    dead_mask = torch.arange(64) < 20
    output = reference(x, dead_mask=dead_mask, total_variance=torch.tensor(1.0))
    (output.fvu + 0.25 * output.auxk_loss).backward()

    decoder, encoder = reference.W_dec.detach().numpy(), reference.encoder.weight.detach().numpy()
    parameters = Parameters(
        decoder, encoder - decoder, np.zeros(64, "f"), np.zeros(16, "f"), np.eye(16, dtype="f")
    )
    parameters, batch = jax.device_put((parameters, TokenBatch(x.numpy(), x.numpy(), np.ones(50, bool))))
    objective = Objective(AutoencoderType.encoder_form, TopK(5), 0.25, get_default_kernels())
    terms, outputs = objective.backpropagate(
        parameters, objective.get_product_rows(parameters), batch, dead_mask.numpy()
    )
    gradient = objective.densify_gradient(terms)
    assert np.square(outputs.residual).sum() == pytest.approx(output.fvu.item(), rel=1e-5)
    # sparsify passes none of AuxK's gradient to the encoder, so only live rows compare there.
    np.testing.assert_allclose(gradient.encoder_weights[20:], reference.encoder.weight.grad[20:], atol=1e-4)
    np.testing.assert_allclose(gradient.decoder - gradient.encoder_weights, reference.W_dec.grad, atol=1e-4)


@pytest.mark.parametrize("name", steppers.CONTENDERS)
def test_benchmark_implementations_run_one_step(name):
    build, candidates = steppers.CONTENDERS[name]
    for settings in candidates:
        run_steps = build(steppers.Size(16, 64, 4, 128), **settings)
        assert all(run_steps(zipf) >= 1 for zipf in (False, True))


def test_hub_dataset_streams_through_datasets_library(tmp_path, monkeypatch):
    """`datasets` resolves a local directory with the dataset's name before it queries the Hub."""
    directory = tmp_path / "owner" / "wiki"
    directory.mkdir(parents=True)
    subset = "- config_name: 20231101.ja\n  data_files:\n  - split: test\n    path: ja.jsonl\n"
    (directory / "README.md").write_text(f"---\nconfigs:\n{subset}---\n")
    (directory / "ja.jsonl").write_text('{"text": "契約"}\n{"text": "川"}\n')
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    (corpus,) = parse_corpora("data.train", "hf://owner/wiki/20231101.ja@test:0.5")
    assert sorted(read_documents(corpus, DataConfig())) == ["契約", "川"]
