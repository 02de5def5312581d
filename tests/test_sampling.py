"""A sample is representative of its whole corpus."""

import gzip
import itertools
import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from splits import decode_spans, read_rows, split
from tiny import documents

from sae_jax.config.schema import DataConfig
from sae_jax.data import documents as document_reader
from sae_jax.data import passages, sampling
from sae_jax.data.corpora import parse_corpora
from sae_jax.data.prompts import read_pairs, sample_prompts

TEXTS = [f"{index} 川 {text[: index % 40]}".strip() for index, text in enumerate(documents(2000, "abcdefgh"))]


def write_texts(directory, layout):
    directory.mkdir()
    if layout == "parquet":
        pyarrow.parquet.write_table(
            pyarrow.table({"text": TEXTS}), directory / "a.parquet", row_group_size=300
        )
    elif layout == "shards":
        for start in range(0, len(TEXTS), 7):
            (directory / f"{start:05}.txt").write_text("\n".join(TEXTS[start : start + 7]))
    else:
        name, content = {
            "lf": ("a.txt", "\n".join(TEXTS)),
            "cr": ("a.txt", "\r".join(TEXTS)),
            "crlf": ("a.txt", "\ufeff" + "\r\n\r\n".join(TEXTS)),
            "jsonl": ("a.jsonl", "".join(json.dumps({"text": text}) + "\n" for text in TEXTS)),
            "gzip": ("a.txt.gz", "\n".join(TEXTS)),
            "jsonl_gzip": ("a.jsonl.gz", "".join(json.dumps({"text": text}) + "\n" for text in TEXTS)),
            "csv": ("a.csv", "\n".join(["text", *TEXTS])),
        }[layout]
        (directory / name).write_bytes(
            gzip.compress(content.encode()) if "gzip" in layout else content.encode()
        )
    return sampling.CorpusSample(parse_corpora("data", str(directory))[0], DataConfig())


LAYOUTS = ["lf", "cr", "crlf", "jsonl", "gzip", "jsonl_gzip", "csv", "parquet", "shards"]


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(sampling, "BLOCK_SIZE", 101)
    monkeypatch.setattr(sampling, "FIRST_ROUND_BLOCK_COUNT", 64)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_large_corpus_sample_is_complete_and_uniform(tmp_path, layout, small_blocks):
    sample = write_texts(tmp_path / layout, layout)
    texts = [passage.text for passage in sample]
    assert sorted(texts) == sorted(TEXTS)
    assert np.bincount([int(text.split()[0]) // 500 for text in texts[:120]], minlength=4).min() > 12
    assert [passage.text for passage in sample] == texts


def test_small_corpus_order_is_independent_of_layout(tmp_path):
    assert len({tuple(write_texts(tmp_path / layout, layout)) for layout in LAYOUTS}) == 1


def test_large_file_is_read_partially(tmp_path, small_blocks, monkeypatch):
    read_line_range, sizes = document_reader.read_line_range, []

    def record_size(*arguments):
        offset, content = read_line_range(*arguments)
        sizes.append(len(content))
        return offset, content

    monkeypatch.setattr(document_reader, "read_line_range", record_size)
    assert len(list(itertools.islice(write_texts(tmp_path / "lf", "lf"), 100))) == 100
    assert 0 < sum(sizes) < (tmp_path / "lf/a.txt").stat().st_size / 5


def test_language_sorted_corpus_splits_evenly(tmp_path):
    (tmp_path / "a.txt").write_text("\n".join(documents(1000, "abcd") + documents(1000, "wxyz")))
    data_split = split(tmp_path / "a.txt", train_tokens=8000, eval_tokens=5000)
    for text in map(decode_spans, (data_split.train, data_split.held_out)):
        assert text.count("a") / (text.count("a") + text.count("z")) == pytest.approx(0.5, abs=0.15)


def test_long_documents_are_chunked_and_do_not_cross_split(tmp_path, monkeypatch):
    monkeypatch.setattr(passages, "MAX_PASSAGE_LENGTH", 20)
    (tmp_path / "a.txt").write_text("\n".join(chr(0x4E00 + index) * 2000 for index in range(40)))
    data_split = split(tmp_path / "a.txt", train_tokens=2000, eval_tokens=500)
    train, held_out = (set(decode_spans(spans)) - {"\0"} for spans in (data_split.train, data_split.held_out))
    assert len(train) > 20
    assert not train & held_out


@pytest.mark.parametrize(("train_tokens", "eval_tokens"), [(None, None), (500, 200)])
def test_class_sorted_array_splits_evenly(tmp_path, train_tokens, eval_tokens):
    np.save(tmp_path / "a.npy", np.arange(10_000.0)[:, None])
    data_split = split(tmp_path / "a.npy", None, train_tokens, eval_tokens)
    for rows in map(read_rows, (data_split.train, data_split.held_out)):
        fractions = np.bincount(rows[:, 0].astype(int) // 1000, minlength=10) / len(rows)
        np.testing.assert_allclose(fractions, 0.1, atol=0.04)


def test_pairs_and_prompts_are_sampled_uniformly(tmp_path):
    (tmp_path / "a.tsv").write_text("en\tde\n" + "".join(f"a b {n}\tc d {n}\n" for n in range(2000)))
    (tmp_path / "a.txt").write_text("".join(f"a b {n}\n" for n in range(2000)))
    small, large = (read_pairs(str(tmp_path / "a.tsv"), "utf-8", count) for count in (100, 200))
    assert [text[4:] for text in small.sentences["en"]] == [text[4:] for text in small.sentences["de"]]
    assert set(small.sentences["en"]) < set(large.sentences["en"])
    for texts in (small.sentences["en"], sample_prompts(str(tmp_path / "a.txt"), DataConfig(), 100)):
        assert len(texts) == 100
        assert np.bincount([int(text[4:]) // 500 for text in texts], minlength=4).min() > 12
