"""File listing for directories and glob patterns, and its stability for stored runs."""

import json

import numpy as np
import pytest
from etils import epath
from tiny import documents, run

from sae_jax.config.schema import DataConfig
from sae_jax.data.corpora import parse_corpora
from sae_jax.data.documents import read_documents
from sae_jax.errors import UserError
from sae_jax.loading.inputs import Inputs
from sae_jax.probing.provenance import Provenance
from sae_jax.runtime.fingerprints import fingerprint_file


def write_tree(root, contents):
    for name, content in contents.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content)


def read_corpora(value):
    return [list(read_documents(corpus, DataConfig())) for corpus in parse_corpora("data.train", str(value))]


@pytest.mark.parametrize(
    ("contents", "expected"),
    [
        ({"data.csv": "id,text\n1,one\n2,two\n", "README.txt": "About this"}, ["one", "two"]),
        ({"a.txt": "one", "b.csv": "text\ntwo\n", "LICENSE.txt": "MIT"}, ["one", "two"]),
        (
            {"a.txt": "one", "b/c/d.jsonl": '{"text": "two"}', "b/empty.txt": "", ".git/x.txt": "no"},
            ["one", "two"],
        ),
        ({"a.txt": "one", "index.csv": "file,title\na.txt,The first of them\n", "n.csv": "1,2\n"}, ["one"]),
        ({"a.txt": "one", "run/config.json": '{"format_version": 2}', "run/method.txt": "no"}, ["one"]),
        ({"a.txt": "one", "gpt2/config.json": '{"model_type": "gpt2"}', "gpt2/merges.txt": "no"}, ["one"]),
        ({"a.txt": "one", "a.txt.zip": "archive", "cache/x.npy": "array"}, ["one"]),
    ],
)
def test_directory_lists_only_data_files(tmp_path, contents, expected):
    write_tree(tmp_path, contents)
    assert read_corpora(tmp_path) == [expected]


@pytest.mark.parametrize(
    ("contents", "expected_message"),
    [
        ({"notes.txt": "one", "data.csv": "id,body\n1,Text in another column\n"}, "data.csv .* data.column"),
        ({"a.txt": "one", "b.jsonl.zst": "compressed"}, "b.jsonl.zst is compressed"),
        ({"README.txt": "About this", "data.arrow": "rows"}, "no data file"),
    ],
)
def test_unreadable_file_in_directory_is_rejected(tmp_path, contents, expected_message):
    write_tree(tmp_path, contents)
    with pytest.raises(UserError, match=expected_message):
        read_corpora(tmp_path)


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("v1/**/*.txt", ["one", "two"]),
        ("v1/**", ["one", "two", "three"]),
        ("v1/*", ["one", "two", "three"]),
        ("v[1]/*.txt", ["bracket"]),
        ("v[1]", ["bracket"]),
        ("v[0-9]/*.txt", ["one"]),
        ("*/sub/*.txt", ["two"]),
    ],
)
def test_patterns_expand_below_literal_directories(tmp_path, pattern, expected):
    contents = {
        "v1/a.txt": "one",
        "v1/sub/b.txt": "two",
        "v1/sub/c.csv": "text\nthree",
        "v[1]/a.txt": "bracket",
    }
    write_tree(tmp_path, contents)
    assert read_corpora(tmp_path / pattern) == [expected]


def test_symlink_cycle_lists_each_file_once(tmp_path):
    write_tree(tmp_path, {"sub/a.txt": "one"})
    (tmp_path / "sub/parent").symlink_to(tmp_path)
    assert read_corpora(tmp_path) == [["one"]]


def test_subdirectory_can_be_separate_corpus(tmp_path):
    write_tree(tmp_path, {"a.txt": "one", "sub/b.txt": "two"})
    assert read_corpora(f"{tmp_path}:1,{tmp_path}/sub:2") == [["one"], ["two"]]


@pytest.mark.parametrize(("address", "stored_file"), [("v[1]", "v[1]/a.txt"), ("v[1]/*.txt", "v1/a.txt")])
def test_legacy_run_preserves_file_list(tmp_path, model, address, stored_file):
    write_tree(
        tmp_path, {"v[1]/a.txt": "one", "v[1]/b.csv": "text\nx", "v[1]/sub/c.txt": "y", "v1/a.txt": "z"}
    )
    data = DataConfig(train=str(tmp_path / address))
    stored_fingerprints = [[fingerprint_file(tmp_path / stored_file, 2), None]]
    config = {
        "command": "train",
        "data": {"train": data.train},
        "inputs": {"data.train": stored_fingerprints},
    }
    write_tree(tmp_path, {"run/config.json": json.dumps(config)})
    inputs = Inputs(str(model), data, 0, tmp_path / "run")
    assert inputs.compute_fingerprints(2)["data.train"] == stored_fingerprints
    assert [str(path) for path in inputs.train[0].paths] == [str(tmp_path / stored_file)]


@pytest.mark.slow
@pytest.mark.parametrize("initial_address", ["corpus", "corpus/a.txt"])
def test_new_subdirectory_invalidates_run(tmp_path, text_keys, initial_address):
    write_tree(tmp_path, {"corpus/a.txt": "\n".join(documents(200, "abc"))})
    keys, output_directory = {**text_keys, "data.train": tmp_path / initial_address}, tmp_path / "corpus/run"
    assert run("harvest", keys, output_directory) == run("harvest", keys, output_directory)
    write_tree(tmp_path, {"corpus/sub/b.txt": "more"})
    with pytest.raises(UserError, match=r"data\.train is not what it was"):
        run("harvest", {**keys, "data.train": tmp_path / "corpus"}, output_directory)


@pytest.mark.parametrize(
    "content",
    [b"", b'{"a": 1}\n{"a": 2}\n', b"\xff\xfe\x00", b'{"format_version": "1.0"}', b'{"format_version": 99}'],
)
def test_unrelated_json_beside_activations_is_ignored(tmp_path, content):
    np.save(tmp_path / "y.npy", np.ones((4, 2), np.float32))
    (tmp_path / "y.json").write_bytes(content)
    assert Provenance.from_files([epath.Path(tmp_path / "y.npy")], []).origin.model is None
