"""Held-out data contains no duplicate of the training data."""

import json
import shutil

import numpy as np
import pytest
from splits import decode_spans, read_rows, split
from tiny import documents, planted, run

from sae_jax.config.schema import DataConfig
from sae_jax.data.hashes import DataHashes
from sae_jax.data.prompts import LabelledTable, read_labelled
from sae_jax.errors import UserError
from sae_jax.features.labelled_split import split_by_label
from sae_jax.stats import compute_auc_with_interval

LINES = [text for text in documents(400, "abcdefghijklmnop", seed=3) if len(text) > 40][:200]
ONE_DEVICE = {"model.dtype": "float32", "mesh.data": 1, "mesh.model": 1}
EDITS = {
    "suffix": lambda text: f"{text} [edit]",
    "prefix": lambda text: f"12. {text}",
    "upper_case": str.upper,
    "embedded": lambda text: f"{documents(1, 'xyz', len(text))[0]} {text} {text[::-1] * 3}",
}


def find_lines(spans):
    text = decode_spans(spans).lower()
    return {line for line in LINES if line in text}


@pytest.mark.parametrize("edit", EDITS)
def test_near_copies_do_not_cross_the_split(tmp_path, edit):
    (tmp_path / "a.txt").write_text("\n".join([*LINES, *map(EDITS[edit], LINES)]))
    data_split = split(tmp_path / "a.txt", context=512)
    train, held_out = find_lines(data_split.train), find_lines(data_split.held_out)
    assert len(held_out) > 15
    assert len(train) > 130
    assert data_split.overlap_count > 15
    # A held-out document that embeds a training line is mostly new text, so it is not a near copy.
    held_out_text = decode_spans(data_split.held_out)
    assert not {line for line in train & held_out if line[::-1] not in held_out_text}


@pytest.mark.parametrize("seed", range(3))
def test_shared_template_is_not_a_near_copy(tmp_path, seed):
    template = " ".join(documents(6, "qrstuvwxyz", seed))
    texts = [f"{template} {line} {template[:70]}" for line in LINES]
    (tmp_path / "distinct.txt").write_text("\n".join(texts))
    data_split = split(tmp_path / "distinct.txt", context=512)
    assert data_split.overlap_count == 0
    assert len(find_lines(data_split.train) | find_lines(data_split.held_out)) == len(LINES)
    queries = [f"{text} [edit]" for text in texts]
    assert (
        DataHashes.from_texts(texts[:100]).find_copies(queries, True).tolist() == [True] * 100 + [False] * 100
    )


def test_near_copies_can_be_kept(tmp_path):
    (tmp_path / "a.txt").write_text("\n".join([*LINES, *map(EDITS["suffix"], LINES)]))
    assert split(tmp_path / "a.txt", drop_near_copies=False).overlap_count == 0


def test_repeated_rows_do_not_cross_the_split(tmp_path):
    x = np.random.default_rng(0).standard_normal((1000, 4), np.float32)
    np.save(tmp_path / "a.npy", np.concatenate([x, x[::-1]]))
    data_split = split(tmp_path / "a.npy")
    train, held_out = (set(map(bytes, read_rows(spans))) for spans in (data_split.train, data_split.held_out))
    assert not train & held_out
    assert len(train | held_out) == 1000


@pytest.mark.slow
@pytest.mark.parametrize("form", ["joined", "harvested"])
def test_evaluate_excludes_transformed_training_text(text_run, text_keys, trained_lines, tmp_path, form):
    joined_lines = [
        f"{first} {second}" for first, second in zip(trained_lines[::2], trained_lines[1::2], strict=False)
    ]
    (held_out := tmp_path / "a.txt").write_text("\n".join(joined_lines + LINES[:3]))
    if form == "harvested":
        keys = {"model.name": text_keys["model.name"], "sae.layers": 1, "data.context": 16, **ONE_DEVICE}
        held_out = run("harvest", {**keys, "data.train": held_out}, tmp_path / "harvest")["activations"][0][
            "path"
        ]
    keys = {"saes": text_run, "layer": 1, "data.held_out": held_out, **ONE_DEVICE}
    results = run("evaluate", keys, tmp_path / "out")
    assert len(joined_lines) > 5
    assert results["overlap_dropped"] >= len(joined_lines)
    assert results["saes"][0]["tokens"] == sum(map(len, LINES[:3]))


@pytest.mark.slow
def test_harvested_documents_do_not_cross_split(text_keys, tmp_path):
    """Each document has 41 characters, and so 41 adjacent rows."""
    (tmp_path / "a.txt").write_text(
        "\n".join(chr(33 + index) + line[:39] + "." for index, line in enumerate(LINES[:90]))
    )
    keys = {"model.name": text_keys["model.name"], "sae.layers": 1, "data.context": 16, **ONE_DEVICE}
    path = run("harvest", {**keys, "data.train": tmp_path / "a.txt"}, tmp_path / "harvest")["activations"][0][
        "path"
    ]
    data_split = split(path)
    train, held_out = (
        set(np.fromfile(span.indices_path, "<i8") // 41) for span in data_split.train + data_split.held_out
    )
    assert not train & held_out
    assert (len(train), len(held_out)) == (78, 12)


@pytest.fixture(scope="module")
def array_run(array_keys, tmp_path_factory):
    directory = tmp_path_factory.mktemp("array_run")
    shutil.copy(array_keys["data.train"], directory / "x.npy")
    run("train", {**array_keys, "data.train": directory / "x.npy"}, directory / "run")
    return directory


@pytest.mark.slow
def test_evaluate_excludes_copied_training_rows(array_run, tmp_path):
    np.save(tmp_path / "y.npy", np.concatenate([np.load(array_run / "x.npy")[::-1], planted(500, seed=1)[0]]))
    keys = {"saes": array_run / "run", "data.held_out": tmp_path / "y.npy", **ONE_DEVICE}
    results = run("evaluate", keys, tmp_path / "out")
    assert (results["overlap_dropped"], results["saes"][0]["tokens"]) == (7680, 9500 - 7680)


@pytest.mark.slow
def test_moved_array_is_accepted_and_modified_array_rejected(array_keys, tmp_path):
    (tmp_path / "old").mkdir()
    shutil.copy(array_keys["data.train"], tmp_path / "old/x.npy")
    expected = run("train", {**array_keys, "data.train": tmp_path / "old/x.npy"}, tmp_path / "old/run")[
        "saes"
    ][0]["fvu"]
    moved_directory = (tmp_path / "old").rename(tmp_path / "new")
    (moved_directory / "run/results.json").unlink()
    assert (
        run("train", {**array_keys, "data.train": moved_directory / "x.npy"}, moved_directory / "run")[
            "saes"
        ][0]["fvu"]
        == expected
    )
    keys = {"saes": moved_directory / "run", **ONE_DEVICE}
    assert run("evaluate", keys, tmp_path / "a")["saes"][0]["fvu"] == pytest.approx(expected)
    np.save(moved_directory / "x.npy", np.load(moved_directory / "x.npy")[::-1])
    with pytest.raises(UserError, match=r"x\.npy has changed"):
        run("evaluate", keys, tmp_path / "b")


@pytest.mark.parametrize("seed", range(10))
def test_label_split_groups_prompts_and_near_copies(seed):
    rng = np.random.default_rng(seed)
    prompt_indices = np.repeat(np.arange(40), 6)
    labels = (rng.random(40) < 0.5)[prompt_indices] ^ (rng.random(len(prompt_indices)) < 0.02)
    exchanges = [
        (LINES[prompt_index] + " [edit]" * (row % 2), f"response {row}")
        for row, prompt_index in enumerate(prompt_indices)
    ]
    held_out = split_by_label(LabelledTable(exchanges, labels.tolist()), seed)
    for label in (False, True):
        assert not set(prompt_indices[held_out & (labels == label)]) & set(
            prompt_indices[~held_out & (labels == label)]
        )
    assert 0.1 < held_out.mean() < 0.5


def test_auc_interval_counts_a_repeated_row_once():
    scores, positive = np.random.default_rng(0).standard_normal(20), np.arange(20) % 2 == 0
    clusters = np.repeat(np.arange(20), 6)
    assert compute_auc_with_interval(scores[clusters], positive[clusters], clusters)[1] == pytest.approx(
        compute_auc_with_interval(scores, positive)[1]
    )


@pytest.mark.slow
def test_causal_test_excludes_ranking_prompts(study_keys, tmp_path):
    prompts = [" ".join(text.split()[:4]) for text in documents(80, "abcdefgh", seed=2)]
    rows = [
        {"prompt": prompt, "response": response, "label": index % 2}
        for index, prompt in enumerate(prompts)
        for response in documents(3, "ab", seed=index)
    ]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    keys = {**study_keys, "layer": 1}
    results = run("find", {**keys, "concept": tmp_path / "a.jsonl"}, tmp_path / "find")
    assert results["ranked_on"] == results["held_out"] == 120
    keys |= {"features": tmp_path / "find", "prompts": tmp_path / "a.jsonl", "test.fires_on": 41}
    with pytest.raises(UserError, match="only 40 of the 80 prompts"):
        run("causal_test", keys, tmp_path / "test")
    keys |= {"test.fires_on": 5, "test.features": 3, "test.steering_prompts": 0}
    run("causal_test", keys, tmp_path / "test")
    tested_prompts = json.loads((tmp_path / "test/plan.json").read_text())["prompts"]["prompts"]
    held_out = split_by_label(read_labelled(str(tmp_path / "a.jsonl"), DataConfig(), None), 0)
    assert set(tested_prompts) == {
        row["prompt"] for row, is_held_out in zip(rows, held_out, strict=True) if is_held_out
    }
