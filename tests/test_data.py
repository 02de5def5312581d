import gzip
import json
import sys

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from splits import CHARACTER_TOKENISER, decode_spans, split
from tiny import documents

from sae_jax.config.schema import DataConfig
from sae_jax.data import documents as document_reader
from sae_jax.data import passages
from sae_jax.data.corpora import parse_corpora
from sae_jax.data.rows import concatenate_rows, shuffle_rows
from sae_jax.data.split import SplitRequest
from sae_jax.data.text_split import split_text
from sae_jax.errors import UserError
from sae_jax.training.shuffle import NO_TOKEN, ShuffleSchedule

TEXTS = ['"Quoted," she said.', "契約を結ぶ。", "=1+1\u2028</script>"]
JSONL = "\n".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) for text in TEXTS)


def encode_parquet(column):
    sink = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(pyarrow.table({column: [TEXTS[0], None, *TEXTS[1:]]}), sink)
    return sink.getvalue().to_pybytes()


def read_texts(path, **settings):
    return list(
        document_reader.read_documents(parse_corpora("data.train", str(path))[0], DataConfig(**settings))
    )


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "\n".join(TEXTS).encode()),
        ("A.TXT", ("\ufeff" + "\r\n\r\n".join(TEXTS) + "\r\n \r\n").encode()),
        ("a.txt", "\r".join(TEXTS).encode()),
        ("a.txt.gz", gzip.compress("\n".join(TEXTS).encode())),
        ("a, b.jsonl", JSONL.encode()),
        ("a.jsonl", ("\ufeff\r\n" + JSONL.replace("\n", "\r\n\r\n").replace('"text"', '"Text"')).encode()),
        ("a.jsonl.gz", gzip.compress((JSONL + '\n{"text": null}\n{"text": ""}').encode())),
        ("a.parquet", encode_parquet("text")),
        ("a.parquet.gz", gzip.compress(encode_parquet("TEXT"))),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_file_formats_yield_same_documents(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert read_texts(tmp_path / name) == TEXTS


@pytest.mark.parametrize(
    ("name", "content", "expected_message"),
    [
        ("a.txt", b"", "is empty"),
        ("a.txt", TEXTS[1].encode("shift_jis"), "set data.encoding"),
        ("a.txt", "words".encode("utf-16"), "set data.encoding"),
        ("a.txt.gz", gzip.compress(JSONL.encode())[:-20], "not a whole gzip"),
        ("a.jsonl", (JSONL + "\n{broken").encode(), "line 4, is not JSON"),
        ("a.jsonl", b'{"body": "x"}', "only body: set data.column"),
        ("a.jsonl", b'{"text": [1, 2]}', "list values"),
        ("a.json", b'[{"text": "x"}]', "not an object"),
        ("a.parquet", b"not parquet", "as Parquet"),
        ("a.docx", b"x", "is not named"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_file_error_names_cause(tmp_path, name, content, expected_message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=expected_message):
        read_texts(tmp_path / name)


def test_custom_encoding_and_column(tmp_path):
    (tmp_path / "a.jsonl").write_bytes(json.dumps({"本文": TEXTS[1]}, ensure_ascii=False).encode("shift_jis"))
    assert read_texts(tmp_path / "a.jsonl", encoding="shift_jis", column="本文") == [TEXTS[1]]


def test_overlong_line_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr("sae_jax.data.lines.MAX_LINE_LENGTH", 100)
    (tmp_path / "a.txt").write_text("x" * 1000)
    with pytest.raises(UserError, match="over 100 characters"):
        read_texts(tmp_path / "a.txt")


def test_directory_or_glob_is_one_corpus(tmp_path):
    for index, text in enumerate(TEXTS):
        (tmp_path / f"part{index}.txt").write_text(text)
    assert read_texts(tmp_path) == read_texts(tmp_path / "part*.txt") == TEXTS


def test_hub_data_error_names_missing_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(UserError, match="hub extra"):
        read_texts("hf://wikimedia/wikipedia/20231101.ja:0.5")


@pytest.mark.parametrize("context", [4, 16, 61])
def test_rows_start_with_bos_and_lose_no_text(tmp_path, monkeypatch, context):
    monkeypatch.setattr(passages, "MAX_PASSAGE_LENGTH", 20)
    texts = documents(40, "abc")
    (tmp_path / "a.txt").write_text("\n".join(texts))
    spans = split(tmp_path / "a.txt", eval_tokens=0, context=context).train
    assert all(row.content[0] == 0 for row in concatenate_rows(spans))
    text = decode_spans(spans)
    assert sorted(text.replace("\0", "")) == sorted("".join(texts))
    assert all(passage.text in text for passage in passages.split_documents(texts))


@pytest.mark.parametrize("held_out_file", [False, True])
def test_duplicate_documents_do_not_cross_split(tmp_path, held_out_file):
    texts = [chr(0x4E00 + index) * 9 for index in range(200)]
    path = tmp_path / "a.txt"
    path.write_text("\n".join(texts + texts[::-1]))
    data_split = split(path, path if held_out_file else None, eval_tokens=500)
    train, held_out = (set(decode_spans(spans)) - {"\0"} for spans in (data_split.train, data_split.held_out))
    assert not train & held_out
    assert len(train | held_out) == 200
    assert data_split.overlap_count == (2 * len(held_out) if held_out_file else 0)


def test_held_out_text_is_independent_of_train_tokens(corpora):
    small, large = (split(corpora[0], train_tokens=tokens, eval_tokens=900) for tokens in (1000, 9000))
    assert decode_spans(small.held_out) == decode_spans(large.held_out)


def test_split_reads_only_required_text():
    texts, max_index = documents(3000, "abc"), 0

    class Stream:
        def __iter__(self):
            nonlocal max_index
            for index, passage in enumerate(passages.split_documents(texts)):
                max_index = max(max_index, index)
                yield passage

    split_text(
        SplitRequest(parse_corpora("data", "sampled"), [], 8000, 1000, 16),
        lambda _: Stream(),
        CHARACTER_TOKENISER,
    )
    assert sum(map(len, texts[:max_index])) < 1.5 * 9000


def test_corpora_are_mixed_by_weight(corpora):
    weighted = f"{corpora[0]}:3,{corpora[1]}:1"
    assert [span.token_count for span in split(weighted, None, 8000, 400).train] == [6000, 2000]
    first, second = split(f"{corpora[0]}:1,{corpora[1]}:2").train
    assert second.token_count == pytest.approx(2 * first.token_count, abs=1)
    with pytest.raises(UserError, match=r"needs 20,000 tokens of .*xx.txt"):
        split(f"{corpora[0]}:1,{corpora[1]}:4", None, 25_000)


def test_unweighted_short_corpus_is_fully_used(corpora):
    long, short = split(f"{corpora[0]},{corpora[1]}", None, 28_000, 0).train
    assert short.token_count == split(corpora[1], eval_tokens=0).train[0].token_count < 14_000
    assert long.token_count + short.token_count == 28_000


@pytest.mark.parametrize(
    ("train_tokens", "eval_tokens"), [(None, None), (900, 100), (950, None), (None, 300)]
)
@pytest.mark.parametrize("is_same_file", [False, True])
def test_activation_splits_are_disjoint(tmp_path, train_tokens, eval_tokens, is_same_file):
    path = tmp_path / "a.npy"
    np.save(path, np.arange(1000, dtype=np.float16)[:, None])
    data_split = split(path, path if is_same_file else None, train_tokens, eval_tokens)
    train, held_out = (
        np.concatenate([row.content[row.is_valid, 0] for row in concatenate_rows(spans)])
        for spans in (data_split.train, data_split.held_out)
    )
    assert len({*train, *held_out}) == len(train) + len(held_out)
    assert train_tokens in (None, len(train))
    assert eval_tokens in (None, len(held_out))


def test_row_order_depends_only_on_seed(corpora):
    spans = split(corpora[0], train_tokens=1600).train
    first, repeated, other = (
        [row.content.tobytes() for row in shuffle_rows(spans, seed)] for seed in (0, 0, 1)
    )
    assert first == repeated != other
    assert sorted(first) == sorted(other)


@pytest.mark.parametrize("seed", range(20))
def test_schedule_visits_each_token_once_per_pass(seed):
    rng = np.random.default_rng(seed)
    schedule = ShuffleSchedule(
        *(int(rng.integers(1, upper_bound)) for upper_bound in (60, 20, 200, 4, 500)), seed
    )
    visits = np.zeros(schedule.row_count * schedule.context, int)
    for step in range(schedule.step_count):
        tokens = schedule.get_token_indices(step)
        first = schedule.get_row_indices(step // schedule.steps_per_block).start * schedule.context
        np.add.at(visits, first + tokens[tokens != NO_TOKEN], 1)
    assert (visits == schedule.pass_count).all()
