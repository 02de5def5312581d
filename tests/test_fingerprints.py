"""A second run in one output directory never returns the result of other inputs."""

import functools
import json
import os
import runpy
import shutil

import numpy as np
import pytest
import safetensors.numpy
from tiny import documents, run

from sae_jax.control.judges.fingerprint import fingerprint_function
from sae_jax.errors import UserError
from sae_jax.models.source import ModelSource
from sae_jax.runtime import fingerprints

JUDGE = """
import re
WORDS, PATTERN, CALLS = {"ab", "cd"}, re.compile("e+"), []

class Scale:
    def _clip(self, count):
        return min(1 + count, 5)

def count_words(text, weight=1):
    return weight * sum(map(text.count, WORDS)) + len(PATTERN.findall(text))

def judge(prompts, responses):
    CALLS.append(prompts)
    return [Scale()._clip(count_words(text)) for text in responses]
"""
JUDGE_EDITS = [
    ('"cd"', '"dc"'),
    ("e+", "f+"),
    ("1 + count", "2 + count"),
    ("weight=1", "weight=2"),
    ("in responses", "in prompts"),
]


def change_last_block(model):
    tensors = safetensors.numpy.load_file(model / "model.safetensors")
    tensors["layers.2.mlp.down_proj.weight"][-1, -1] += 1
    safetensors.numpy.save_file(tensors, model / "model.safetensors")


def replace_text(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize("min_cached_size", [0, 2**28])
def test_large_file_fingerprint_covers_every_byte(tmp_path, monkeypatch, min_cached_size):
    monkeypatch.setattr(fingerprints, "MIN_CACHED_SIZE", min_cached_size)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (path := tmp_path / "a.tsv").write_bytes(bytes(21_000_000))
    results, file_stat = [fingerprints.fingerprint_file(path)], path.stat()
    for offset in np.random.default_rng(0).integers(21_000_000, size=8):
        with path.open("r+b") as file:
            os.pwrite(file.fileno(), b"1", offset)
        os.utime(path, ns=(file_stat.st_atime_ns, file_stat.st_mtime_ns))
        results.append(fingerprints.fingerprint_file(path))
    assert len(set(results)) == 9
    assert fingerprints.fingerprint_file(shutil.copy(path, tmp_path / "b.tsv")) == results[-1]


@pytest.mark.parametrize(
    "change",
    [
        change_last_block,
        lambda model: replace_text(model / "config.json", "1e-06", "1e-05"),
        lambda model: replace_text(
            model / "tokenizer.json", '"add_prefix_space": false', '"add_prefix_space": true'
        ),
        lambda model: (model / "chat_template.jinja").write_text("{{ messages }}"),
        lambda model: (model / "generation_config.json").write_text('{"eos_token_id": 7}'),
    ],
)
def test_model_fingerprint_covers_weights_config_and_tokenizer(model, tmp_path, change):
    copy = shutil.copytree(model, tmp_path / "model")
    used_source = ModelSource(copy)
    used_source.tokenise(["a <s>"], literal=True)
    assert used_source.content_fingerprint == ModelSource(model).content_fingerprint
    change(copy)
    assert ModelSource(copy).content_fingerprint != used_source.content_fingerprint


@pytest.mark.parametrize("edit", JUDGE_EDITS)
def test_judge_fingerprint_covers_code_and_constants(tmp_path, edit):
    def load_judge(name, source):
        (tmp_path / name).write_text(source)
        return functools.partial(runpy.run_path(str(tmp_path / name))["judge"])

    judge = load_judge("first.py", JUDGE)
    expected = fingerprint_function(judge)
    judge(["a"], ["b"])
    assert expected.items() <= fingerprint_function(judge).items()
    assert fingerprint_function(load_judge("moved.py", f"UNUSED = 1\n{JUDGE}")) == expected
    assert not expected.items() <= fingerprint_function(load_judge("edited.py", JUDGE.replace(*edit))).items()


@pytest.mark.slow
@pytest.mark.parametrize("command", ["harvest", "control", "find"])
def test_changed_weights_invalidate_run(study_model, study_keys, corpora, tmp_path, command):
    model = shutil.copytree(study_model, tmp_path / "model")
    pairs = [{"source": f"a{n}\n", "target": f"b{n}\n", "answer": "c", "foil": "d"} for n in range(8)]
    (tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    (tmp_path / "other.txt").write_text("xy\nyz")
    keys = {
        "harvest": {
            "data.train": corpora[0],
            "train.tokens": 100,
            "sae.layers": 2,
            "mesh.data": 1,
            "mesh.model": 1,
        },
        "control": {
            "task.name": "own",
            "task.pairs": tmp_path / "pairs.jsonl",
            "task.off_target": tmp_path / "other.txt",
            "selectors": "top_k",
        },
        "find": {**study_keys, "text": "abc"},
    }[command] | {"model.name": model, "model.dtype": "float32"}
    run(command, keys, tmp_path / "out")
    change_last_block(model)
    with pytest.raises(UserError, match=r"model\.name is not what it was"):
        run(command, keys, tmp_path / "out")


def test_changed_sae_config_invalidates_run(study_keys, tmp_path):
    sae = shutil.copytree(study_keys["saes"] / "saes/layer_1", tmp_path / "sae")
    keys = {**study_keys, "saes": sae, "text": "abc"}
    assert run("find", keys, tmp_path / "out") == run("find", keys, tmp_path / "out")
    replace_text(sae / "cfg.json", '"k": 24', '"k": 23')
    with pytest.raises(UserError, match="saes is not what it was"):
        run("find", keys, tmp_path / "out")


@pytest.mark.slow
def test_changed_judge_function_invalidates_run(study_keys, tmp_path):
    (tmp_path / "judge.py").write_text(JUDGE)
    (tmp_path / "a.txt").write_text("\n".join(text[:20] for text in documents(60, "abcdefgh", seed=2)))
    keys = {
        **study_keys,
        "layer": 1,
        "prompts": tmp_path / "a.txt",
        "judge.function": f"{tmp_path}/judge.py:judge",
    }
    run("find", {**study_keys, "layer": 1, "text": "abcdefgh"}, tmp_path / "find")
    keys |= {
        "features": tmp_path / "find",
        "length": 2,
        "test.features": 3,
        "test.steering_prompts": 2,
        "test.fires_on": 5,
    }
    assert run("causal_test", keys, tmp_path / "out") == run("causal_test", keys, tmp_path / "out")
    replace_text(tmp_path / "judge.py", '"cd"', '"dcb"')
    with pytest.raises(UserError, match="the judge function is not what it was"):
        run("causal_test", keys, tmp_path / "out")
