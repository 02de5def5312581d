"""Compare each command's result with that of its PyTorch benchmark baseline."""

import json

import numpy as np
import pytest
import torch
from baselines import causal, generating, hooks, reading, six_axes
from measuring import HERE
from test_control import iterate_pair_records, write_records
from tiny import documents, run

import sae_jax
from sae_jax.control.responses import Writer
from sae_jax.models.hooks import Site

pytestmark = pytest.mark.peers
ONE_DEVICE = {"mesh.data": 1, "mesh.model": 1}
TEXTS = list(dict.fromkeys(text[:14].strip() for text in documents(120, "abcdefghstuvwxyz", seed=8)))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    directory, source_texts = tmp_path_factory.mktemp("inputs"), documents(60, "abcdefgh", seed=9)
    contents = {
        # Rows with a document's end in them, and rows without.
        "held_out.jsonl": [
            json.dumps({"text": " ".join(source_texts[n : n + 10])}) for n in range(0, 60, 10)
        ],
        "concept.jsonl": [json.dumps({"text": text, "label": int("a" in text)}) for text in TEXTS[40:]],
        "prompts.txt": TEXTS[:40],
        "few.txt": ["ab", "abcd", "hg fe"],
    }
    for name, lines in contents.items():
        (directory / name).write_text("\n".join(lines) + "\n")
    return {name.partition(".")[0]: directory / name for name in contents}


@pytest.fixture
def measure_difference(study_keys, tmp_path):
    def run_and_compare(baseline, keys):
        keys = {**study_keys, "layer": 1, **keys} if "model.name" not in keys else keys
        run(baseline.__name__, keys, tmp_path / "out")
        return baseline(keys, tmp_path / "out")

    return run_and_compare


def test_harvest(measure_difference, study_model, files):
    keys = {"model.name": study_model, "data.train": files["held_out"], "sae.layers": 1, "data.context": 16}
    assert (
        measure_difference(
            reading.harvest, {**keys, "train.tokens": 200, "model.dtype": "float32", **ONE_DEVICE}
        )
        < 1e-4
    )


def test_evaluate(measure_difference, files):
    assert measure_difference(reading.evaluate, {"data.held_out": files["held_out"], **ONE_DEVICE}) < 1e-3


def test_cross_lingual(measure_difference, pairs_file):
    assert measure_difference(reading.cross_lingual, {"pairs": pairs_file}) < 1e-2


def test_steer(measure_difference, files, lens):
    feature = int(lens.encode(["abc defg h"]).codes[0].sum(0).argmax())
    keys = {"feature": feature, "prompts": files["few"], "length": 5, "data.held_out": files["held_out"]}
    assert measure_difference(generating.steer, {**keys, "eval.tokens": 500}) == 0


def test_causal_test(measure_difference, files, lens):
    features = np.argsort(-(lens.encode(TEXTS[:40]).pool_codes(0) > 0).sum(0))[:20].tolist()
    keys = {
        "prompts": files["prompts"],
        "features": tuple(features),
        "test.fires_on": 1,
        "test.steering_prompts": 2,
    }
    assert measure_difference(causal.causal_test, keys) < 1e-3


def test_control(measure_difference, study_model, files, tmp_path):
    keys = {
        "model.name": study_model,
        "task.pairs": write_records(tmp_path / "pairs.jsonl", iterate_pair_records()),
    }
    keys |= {"task.off_target": files["few"], "selectors": "driver_omp,top_k", "axes.random_supports": 0}
    assert measure_difference(six_axes.control, keys) < 1e-3


def test_layer_scan(measure_difference, files):
    keys = {
        "concept": files["concept"],
        "prompts": files["few"],
        "scan.neutral": files["few"],
        "groups.texts": 40,
    }
    keys |= {"scan.groupings": "cluster", "scan.controls": 19, "scan.length": 3, "groups.top": 2}
    assert (
        measure_difference(generating.layer_scan, {**keys, "judge.function": f"{HERE / 'judge.py'}:judge"})
        == 0
    )


def test_steered_tokens_match_pytorch_generate():
    name, prompts = "distilbert/distilgpt2", ["The film is", "I thought that the acting was", "It"]
    vectors = 2 * np.random.default_rng(0).standard_normal((3, 768), np.float32)
    actual = Writer(sae_jax.load_model(name, "float32"), prompts, 6).steered(Site(3), vectors)
    reference_model = hooks.Model(name, 3)
    reference = [
        reference_model.generate(reference_model.rows(prompts), 6, lambda x, vector=vector: vector)
        for vector in torch.tensor(vectors)
    ]
    np.testing.assert_array_equal(actual, np.stack(reference))
    assert len(np.unique(actual.reshape(-1, 6), axis=0)) > 3
