"""Runs stored by earlier releases must load. Each format version has an immutable fixture directory."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from etils import epath
from reference import assert_norm_close
from tiny import TURN_END, dense_fvu, documents, results, run, weights

import sae_jax
from sae_jax.config.schema import DataConfig
from sae_jax.control.causal import run_plan
from sae_jax.control.causal_test.stored_plan import load_plan
from sae_jax.data.passages import hash_document
from sae_jax.data.prompts import read_labelled
from sae_jax.data.split import Split
from sae_jax.errors import UserError
from sae_jax.features.search import halves
from sae_jax.probing.lens import Lens
from sae_jax.runtime.files import FORMAT_VERSION
from sae_jax.sae.files import save_sae
from sae_jax.training import loop

KEYS = {"model.dtype": "float32", "sae.width": 16, "sae.k": 2, "train.tokens": 512, "train.batch": 64}
KEYS |= {"eval.tokens": 128, "mesh.data": 1, "mesh.model": 1}


def copy_stored_run(name, tmp_path):
    directory = shutil.copytree(Path(__file__).parent / "stored" / name, tmp_path / "stored")
    for path in directory.rglob("*.json"):
        path.write_text(path.read_text().replace("HERE", str(directory)))
    return directory


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def stored_directory(request, tmp_path):
    return copy_stored_run(f"version_{request.param}", tmp_path)


def test_stored_sae_reproduces_reported_fvu(stored_directory):
    indices_path = stored_directory / "run/token_rows/held_out_0_rows.bin"
    indices = np.fromfile(indices_path, "<i8") if indices_path.exists() else slice(-128, None)
    sae, x = sae_jax.load_sae(stored_directory / "run"), np.load(stored_directory / "x.npy")[indices]
    reported_fvu = results(stored_directory / "run")["saes"][0]["fvu"]
    assert dense_fvu(x, np.asarray(sae.decode(sae.encode(x)))) == pytest.approx(reported_fvu, rel=1e-4)


@pytest.mark.slow
def test_stored_checkpoint_resumes_to_same_fvu(stored_directory, monkeypatch):
    reported_fvu = results(stored_directory / "run")["saes"][0]["fvu"]
    (stored_directory / "run/results.json").unlink()
    shutil.rmtree(stored_directory / "run/saes")
    monkeypatch.delattr(loop, "create_initial_state")
    sae_type = json.loads((stored_directory / "run/config.json").read_text())["sae"].get("type", "topk")
    resumed = run(
        "train",
        {**KEYS, "sae.type": sae_type, "data.train": stored_directory / "x.npy"},
        stored_directory / "run",
    )
    assert resumed["saes"][0]["fvu"] == pytest.approx(reported_fvu, rel=1e-3)


KERNELS = [
    None,
    "fused_gpu",
    pytest.param("fused_gpu", marks=pytest.mark.accelerator("gpu")),
]


@pytest.fixture
def resume_interrupted(tmp_path, monkeypatch):
    """Each run stopped at step 16 of 32, at a width that the fused kernels take."""

    def resume(version, overrides):
        directory = copy_stored_run(f"version_{version}_interrupted", tmp_path)
        monkeypatch.delattr(loop, "create_initial_state")
        keys = {**KEYS, "sae.width": 32, "sae.k": 4, "data.train": directory / "x.npy", **overrides}
        return directory, run("train", keys, directory / "run")["saes"][0]

    return resume


@pytest.mark.slow
@pytest.mark.parametrize("kernels", KERNELS)
def test_version_1_checkpoint_with_adam_state_resumes(resume_interrupted, kernels):
    _, metrics = resume_interrupted(1, {"train.kernels": kernels})
    assert metrics["training"]["step"][-1] == 32
    # The release that stored it continued with Adam and reached this FVU.
    assert metrics["fvu"] == pytest.approx(0.3772, rel=0.1)


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.slow
def test_version_2_pallas_gpu_run_resumes_to_reference_weights(resume_interrupted, kernels):
    directory, _ = resume_interrupted(2, {"sae.type": "jumprelu", "train.kernels": kernels})
    actual = weights(directory / "run")["layer_0"]
    expected = safetensors.numpy.load_file(directory / "final_weights.safetensors")
    for name in ("W_enc", "W_dec", "b_dec"):
        assert_norm_close(actual[name], expected[name], 0.05 if kernels else 1e-3)


@pytest.mark.slow
def test_stored_training_rows_are_excluded_from_evaluation(stored_directory, tmp_path):
    np.save(tmp_path / "y.npy", np.load(stored_directory / "x.npy")[::-1])
    keys = {
        "saes": stored_directory / "run",
        "data.held_out": tmp_path / "y.npy",
        "mesh.data": 1,
        "mesh.model": 1,
    }
    assert run("evaluate", keys, tmp_path / "out")["overlap_dropped"] == 512


@pytest.fixture
def stored_text_directory(tmp_path):
    """Runs on a chat model with no BOS, for which format 2 started each row with the end of a turn."""
    return copy_stored_run("version_2_text", tmp_path)


ONE_DEVICE = {"model.dtype": "float32", "mesh.data": 1, "mesh.model": 1}


@pytest.mark.slow
def test_version_2_text_run_resumes_with_its_rows_and_bos(stored_text_directory, monkeypatch):
    directory = stored_text_directory / "run"
    expected_weights, expected = weights(directory)["layer_1"], results(directory)["saes"][0]
    (directory / "results.json").unlink()
    shutil.rmtree(directory / "saes")
    monkeypatch.delattr(loop, "create_initial_state")
    keys = {
        "model.name": stored_text_directory / "model",
        "data.train": stored_text_directory / "corpus.txt",
        **ONE_DEVICE,
    }
    keys |= {"data.context": 16, "sae.layers": 1, "train.batch": 96, "train.passes": 1}
    keys |= {"sae.width": 160, "sae.k": 24, "train.tokens": 3072, "eval.tokens": 512}
    actual = run("train", keys, directory)["saes"][0]
    assert actual["tokens"] == expected["tokens"]
    assert actual["fvu"] == pytest.approx(expected["fvu"], rel=1e-2)
    assert_norm_close(weights(directory)["layer_1"]["W_dec"], expected_weights["W_dec"], 1e-2)
    assert sae_jax.load_sae(directory).origin.bos == TURN_END


@pytest.mark.slow
def test_version_2_sae_is_evaluated_and_studied_with_its_bos(stored_text_directory, tmp_path):
    expected = results(stored_text_directory / "run")["saes"][0]
    actual = run("evaluate", {"saes": stored_text_directory / "run", **ONE_DEVICE}, tmp_path / "out")["saes"][
        0
    ]
    for key in ("tokens", "fvu", "kl"):
        assert actual[key] == pytest.approx(expected[key], rel=1e-3)
    keys = {"saes": stored_text_directory / "run/checkpoints/16", **ONE_DEVICE}
    assert run("evaluate", keys, tmp_path / "checkpoint")["saes"][0]["tokens"] == expected["tokens"]
    lens = Lens(
        sae_jax.load_model(stored_text_directory / "model", "float32"),
        sae_jax.load_sae(stored_text_directory / "run"),
    )
    assert lens.encode(["abc"]).ids[0] == TURN_END


@pytest.mark.slow
def test_version_2_training_text_is_excluded_from_evaluation(stored_text_directory, tmp_path):
    lines, new_line = (stored_text_directory / "corpus.txt").read_text().splitlines(), documents(1, "xyz")[0]
    trained_lines = [line for line in lines[:40] if hash_document(line) % 8]
    edited_lines = [f"{line} [edit]" for line in trained_lines if len(line) > 30]
    (tmp_path / "a.txt").write_text("\n".join([*trained_lines, *edited_lines, new_line]))
    keys = {"saes": stored_text_directory / "run", "data.held_out": tmp_path / "a.txt", **ONE_DEVICE}
    assert run("evaluate", keys, tmp_path / "text")["saes"][0]["tokens"] == len(new_line)
    keys["data.held_out"] = stored_text_directory / "harvest/activations/layer_1.npy"
    with pytest.raises(UserError, match="documents that the SAE was trained on"):
        run("evaluate", keys, tmp_path / "harvest")


@pytest.mark.slow
def test_version_2_plan_and_ranking_load(stored_text_directory, tmp_path):
    directory = stored_text_directory / "causal_test"
    keys = {
        "saes": stored_text_directory / "run",
        "model.dtype": "float32",
        "prompts": stored_text_directory / "prompts.txt",
    }
    keys |= {
        "features": stored_text_directory / "find",
        "sharing.pairs": 50,
        "test.features": 3,
        "test.prompts": 20,
    }
    keys |= {"test.fires_on": 5, "test.steering_prompts": 4, "test.selection_prompts": 30}
    assert (expected := results(directory)) == run("causal_test", keys, directory)
    (directory / "results.json").unlink()
    actual = run("causal_test", keys, directory)
    assert actual["plan_hash"] == expected["plan_hash"]
    assert actual["tests"][0]["effect"] == pytest.approx(expected["tests"][0]["effect"], rel=1e-3)
    # The ranking hashed each prompt together with its response.
    table = read_labelled(str(stored_text_directory / "concept.jsonl"), DataConfig(), None)
    (tmp_path / "ranked.txt").write_text("\n".join(np.array(table.groups)[~halves(table.labels, seed=0)]))
    with pytest.raises(UserError, match="only 0 of the 20 prompts"):
        run("causal_test", keys | {"prompts": tmp_path / "ranked.txt"}, tmp_path / "out")


@pytest.mark.slow
def test_version_4_plan_keeps_its_hash_and_effects(stored_text_directory):
    directory = epath.Path(__file__).parent / "stored/version_4_plan"
    plan, expected = load_plan(directory / "plan.json"), results(directory)
    sae = sae_jax.load_sae(stored_text_directory / "run")
    tests, _ = run_plan(Lens(sae_jax.load_model(stored_text_directory / "model", "float32"), sae), plan)
    assert plan.hash == expected["plan_hash"]
    for test, expected_test in zip(tests, expected["tests"], strict=True):
        assert test["effect"] == pytest.approx(expected_test["effect"], abs=1e-4)


def test_newer_format_version_is_rejected(stored_directory):
    (stored_directory / "run/saes/layer_0/sae_jax.json").write_text(
        f'{{"format_version": {FORMAT_VERSION + 1}}}'
    )
    with pytest.raises(UserError, match="later sae-jax"):
        sae_jax.load_sae(stored_directory / "run")


def test_schemas_write_the_stored_records_unchanged(tmp_path):
    directory = copy_stored_run(f"version_{FORMAT_VERSION}", tmp_path) / "run"
    save_sae(sae_jax.load_sae(directory), epath.Path(tmp_path / "copy"))
    assert (tmp_path / "copy/sae_jax.json").read_text() == (
        directory / "saes/layer_0/sae_jax.json"
    ).read_text()
    split_record = json.loads((directory / "config.json").read_text())["split"]
    assert json.dumps(Split.from_json(split_record).to_json()) == json.dumps(split_record)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [('"context"', '"length"', 'lacks the key "context"'), ('"bos"', '"eos"', 'unknown key "eos"')],
)
def test_record_with_missing_or_unknown_key_is_rejected(tmp_path, old, new, message):
    path = copy_stored_run("version_3", tmp_path) / "run/saes/layer_0/sae_jax.json"
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(UserError, match=message):
        sae_jax.load_sae(path.parent)
