"""Import SAEs saved by SAELens, sparsify and PyTorch, and export each SAE type to SAELens."""

import json
import shutil

import numpy as np
import pytest
import sae_lens
import sparsify
import torch
from tiny import planted, run

import sae_jax
from sae_jax.errors import UserError
from sae_jax.sae.formats import directories, registry

pytestmark = pytest.mark.peers
X = 1 + 2 * torch.randn(50, 16, generator=torch.manual_seed(0))
ARCHITECTURES = {
    "standard": (sae_lens.StandardSAE, sae_lens.StandardSAEConfig, {}),
    "jumprelu": (sae_lens.JumpReLUSAE, sae_lens.JumpReLUSAEConfig, {}),
    "topk": (sae_lens.TopKSAE, sae_lens.TopKSAEConfig, {"k": 5}),
    "rescaled": (sae_lens.TopKSAE, sae_lens.TopKSAEConfig, {"k": 5, "rescale_acts_by_decoder_norm": True}),
}


def randomise_parameters(module):
    torch.manual_seed(0)
    for weight in module.requires_grad_(False).parameters():
        torch.nn.init.normal_(weight, std=0.5)
    return module


def assert_sae_matches(directory, codes, reconstruction):
    sae = sae_jax.load_sae(directory)
    np.testing.assert_allclose(sae.encode(X.numpy()).dense(sae.latent_count), codes, atol=1e-4)
    np.testing.assert_allclose(
        sae.decode(sae.encode(X.numpy()), X.numpy()), reconstruction, rtol=1e-3, atol=1e-3
    )


@pytest.mark.parametrize("subtracts_bias", [True, False])
@pytest.mark.parametrize(
    "scaling", ["none", "constant_norm_rescale", "layer_norm", "expected_average_only_in"]
)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_saelens_codes_match(tmp_path, architecture, scaling, subtracts_bias):
    sae_class, config, options = ARCHITECTURES[architecture]
    reference = randomise_parameters(
        sae_class(
            config(
                d_in=16,
                d_sae=320,
                normalize_activations=scaling,
                apply_b_dec_to_input=subtracts_bias,
                **options,
            )
        )
    )
    reference.save_model(tmp_path)
    if scaling == "expected_average_only_in":
        saved_config = json.loads((tmp_path / "cfg.json").read_text())
        (tmp_path / "cfg.json").write_text(json.dumps({**saved_config, "norm_scaling_factor": 0.3}))
        reference.fold_activation_norm_scaling_factor(0.3)
    assert_sae_matches(tmp_path, reference.encode(X), reference(X))


@pytest.mark.parametrize(
    ("sae_class", "config"),
    [
        (sae_lens.BatchTopKTrainingSAE, sae_lens.BatchTopKTrainingSAEConfig(d_in=16, d_sae=64, k=5)),
        (
            sae_lens.MatryoshkaBatchTopKTrainingSAE,
            sae_lens.MatryoshkaBatchTopKTrainingSAEConfig(d_in=16, d_sae=64, k=5, matryoshka_widths=[16, 64]),
        ),
    ],
)
def test_saelens_saves_batch_topk_as_jumprelu(tmp_path, sae_class, config):
    trained = randomise_parameters(sae_class(config))
    trained.topk_threshold.fill_(2.0)
    trained.save_inference_model(tmp_path)
    reference = sae_lens.SAE.load_from_disk(tmp_path).requires_grad_(False)
    assert_sae_matches(tmp_path, reference.encode(X), reference(X))


def test_sparsify_codes_match(tmp_path):
    reference = randomise_parameters(
        sparsify.SparseCoder(16, sparsify.SparseCoderConfig(expansion_factor=4, k=5))
    )
    reference.save_to_disk(tmp_path / "h.3")
    values, indices, _ = reference.encode(X)
    assert_sae_matches(
        tmp_path, torch.zeros(50, 64).scatter(1, indices, values), reference.decode(values, indices)
    )
    assert sae_jax.load_sae(tmp_path).layer == 3


@pytest.mark.parametrize(
    "option", [{"activation": "groupmax"}, {"transcode": True}, {"skip_connection": True}]
)
def test_unsupported_sparsify_options_are_rejected(tmp_path, option):
    sparsify.SparseCoder(16, sparsify.SparseCoderConfig(k=4, **option)).save_to_disk(tmp_path / "h.3")
    with pytest.raises(UserError, match=next(iter(option))):
        sae_jax.load_sae(tmp_path)


def test_unsupported_saelens_architecture_is_rejected(tmp_path):
    sae_lens.GatedSAE(sae_lens.GatedSAEConfig(d_in=16, d_sae=64)).save_model(tmp_path)
    with pytest.raises(UserError, match="gated"):
        sae_jax.load_sae(tmp_path)


def test_pickle_codes_match_without_code_execution(tmp_path):
    linear = {"encoder": torch.nn.Linear(16, 64), "decoder": torch.nn.Linear(64, 16, bias=False)}
    reference, b_dec = randomise_parameters(torch.nn.ModuleDict(linear)), torch.randn(16)

    def forward(x):
        values, indices = reference.encoder(x - b_dec).relu().topk(5)
        return (codes := torch.zeros(50, 64).scatter(1, indices, values)), reference.decoder(codes) + b_dec

    (trainer_directory := tmp_path / "trainer_0").mkdir()
    torch.save(
        {**reference.state_dict(), "b_dec": b_dec, "k": torch.tensor(5), "threshold": torch.tensor(9.0)},
        trainer_directory / "ae.pt",
    )
    trainer = {"dict_class": "AutoEncoderTopK", "k": 5, "layer": 3, "submodule_name": "resid_post_layer_3"}
    (trainer_directory / "config.json").write_text(json.dumps({"trainer": trainer}))
    assert_sae_matches(trainer_directory, *forward(X))

    (legacy_directory := tmp_path / "layer4/nl64_k5").mkdir(parents=True)
    tensors = {f"encoder.{name}": tensor for name, tensor in reference.encoder.state_dict().items()}
    torch.save({**tensors, "W_dec": reference.decoder.weight.T, "b_dec": b_dec}, legacy_directory / "sae.pth")
    codes, reconstruction = forward(X / (norms := X.norm(dim=1, keepdim=True)))
    assert_sae_matches(legacy_directory, codes, reconstruction * norms)
    assert sae_jax.load_sae(legacy_directory).layer == sae_jax.load_sae(trainer_directory).layer == 3

    torch.save(reference, trainer_directory / "ae.pt")
    with pytest.raises(UserError, match="no pickled code is run"):
        sae_jax.load_sae(trainer_directory)


def test_saelens_registry_sets_centring_and_neuronpedia_id(tmp_path, monkeypatch):
    """Use the real registry, and mock the Hub with a local directory."""
    reference = randomise_parameters(sae_lens.StandardSAE(sae_lens.StandardSAEConfig(d_in=16, d_sae=64)))
    reference.save_model(tmp_path / "saved")
    hook = "blocks.8.hook_resid_pre"
    directory = shutil.move(tmp_path / "saved", tmp_path / hook)
    (directory / "cfg.json").write_text(json.dumps({"model_name": "gpt2-small", "hook_point": hook}))
    monkeypatch.setattr(
        directories,
        "_list_repository",
        lambda *_: [(f"{hook}/{path.name}", "0") for path in directory.iterdir()],
    )
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda _, name, **__: directory / name)
    centred = X - X.mean(1, keepdim=True)
    assert_sae_matches(
        f"gpt2-small-res-jb:{hook}", reference.encode(centred), reference(centred) + X - centred
    )
    sae = sae_jax.load_sae(f"gpt2-small-res-jb:{hook}")
    assert (sae.origin.model, sae.layer, sae.neuronpedia, sae.incompatibilities) == (
        "openai-community/gpt2",
        7,
        "gpt2-small/8-res-jb",
        {},
    )
    with pytest.raises(UserError, match="did you mean gpt2-small-res-jb"):
        registry.get_location("gpt2-small-res-j", hook)


def test_exported_codes_match_in_saelens(array_keys, tmp_path):
    keys = {**array_keys, "sae.type": ("topk", "batch_topk", "matryoshka", "jumprelu"), "eval.tokens": 0}
    x = planted(200)[0]
    for entry in run("train", keys, tmp_path)["saes"]:
        sae = sae_jax.load_sae(entry["path"])
        reference = sae_lens.SAE.load_from_disk(entry["path"]).requires_grad_(False)
        # As SAEDashboard does first.
        reference.fold_W_dec_norm()
        np.testing.assert_allclose(sae.encode(x).dense(136), reference.encode(torch.tensor(x)), atol=1e-3)
        np.testing.assert_allclose(sae.decode(sae.encode(x)), reference(torch.tensor(x)), atol=1e-3)
