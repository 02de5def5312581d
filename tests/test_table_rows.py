"""Every row of a table is read, counted as dropped, or refused by its line."""

import csv
import io
import json
import random
import re

import numpy as np
import pytest

from sae_jax.config.control import TaskConfig
from sae_jax.config.schema import DataConfig
from sae_jax.control.tasks import multiple_choice
from sae_jax.control.tasks.task_files import read_task_pairs
from sae_jax.data.prompts import read_labelled, read_pairs, read_prompts
from sae_jax.errors import UserError

SENTENCE_PAIRS = [(f"This is row {index}.", f"Das ist Zeile {index}.") for index in range(100)]


@pytest.fixture
def write_file(tmp_path):
    def write(name, content):
        if not isinstance(content, str):
            content = "".join(f"{json.dumps(record)}\n" for record in content)
        (tmp_path / name).write_bytes(content.encode())
        return str(tmp_path / name)

    return write


def join_rows(rows, separator="\t"):
    return "".join(separator.join(row) + "\n" for row in rows)


def format_csv(rows, **dialect):
    buffer = io.StringIO()
    csv.writer(buffer, **dialect).writerows(rows)
    return buffer.getvalue()


def load_pairs(path):
    pairs = read_pairs(path, "utf-8-sig", 10**6)
    return list(zip(*pairs.sentences.values(), strict=True)), pairs.dropped_count, list(pairs.sentences)


def load_labelled(path, positive=None):
    labelled = read_labelled(path, DataConfig(), positive)
    rows = [(str(int(label)), text) for label, text in zip(labelled.labels, labelled.texts, strict=True)]
    return rows, labelled.dropped_count


def load_prompts(path):
    return list(read_prompts(path, DataConfig()))


LOADERS = {
    "pairs": (("en", "de"), lambda path: load_pairs(path)[:2]),
    "labelled": (("label", "text"), load_labelled),
}


def build_rows(kind, row_count):
    return [
        (f"This is row {index}." if kind == "pairs" else str(index % 2), f"Das ist Zeile {index}.")
        for index in range(row_count)
    ]


@pytest.mark.parametrize("kind", LOADERS)
@pytest.mark.parametrize(
    ("name", "separator"), [("a.csv", ","), ("a.csv", ";"), ("a.tsv", "\t"), ("a.txt", "\t")]
)
def test_typed_rows_are_read_or_dropped_or_refused_by_line(write_file, kind, name, separator):
    header, load = LOADERS[kind]
    read_count = 0
    for seed in range(60):
        rng = random.Random(seed)
        rows = build_rows(kind, rng.randint(20, 40))
        corrupted_indices = rng.sample(range(len(rows)), rng.randint(0, 3))
        for index in corrupted_indices:
            template = rng.choice(['"{}', '{}"', '"{}', '{}"', '{} 5" disk', '"Ja", {}', ""])
            rows[index] = (rows[index][0], template.format(rows[index][1]))
        padded_count = rng.choice([0, 0, 8, 16])
        lines = [header] * rng.randint(0, 1)
        corrupted_lines = {len(lines) + index + 1 for index in corrupted_indices}
        lines += [(*row, "") if index < padded_count else row for index, row in enumerate(rows)]
        path = write_file(name, join_rows(lines, separator).replace("\n", rng.choice(["\n", "\r\n"])))
        try:
            loaded_rows, dropped_count = load(path)
        except UserError as error:
            line = re.search(r", line (\d+),", str(error))
            assert line and int(line[1]) in corrupted_lines, (seed, error)
            continue
        read_count += 1
        assert len(loaded_rows) + dropped_count == len(rows), seed
        assert loaded_rows == [row for row in rows if all(row)], seed
    assert read_count >= 20


@pytest.mark.parametrize("kind", LOADERS)
@pytest.mark.parametrize(("name", "separator"), [("a.csv", ","), ("a.csv", ";"), ("a.tsv", "\t")])
def test_rows_from_a_csv_writer_round_trip(write_file, kind, name, separator):
    header, load = LOADERS[kind]
    templates = ["{}", "{}", "{}, and more", '"{}', 'He said "{}"', "{}\nWell, yes", "{}; or not", "sep={}"]
    for seed in range(40):
        rng = random.Random(seed)
        rows = [(first, rng.choice(templates).format(second)) for first, second in build_rows(kind, 20)]
        quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
        content = format_csv([header] * rng.randint(0, 1) + rows, delimiter=separator, quoting=quoting)
        assert load(write_file(name, content)) == (rows, 0), seed


def test_text_file_has_one_prompt_per_line(write_file):
    templates = ["{}", "{}", "{}", '"{}', '{}"', '{} ""', "sep={}", "a, {}"]
    for seed in range(100):
        rng = random.Random(seed)
        prompts = [rng.choice(templates).format(f"Row {index}") for index in range(12)]
        prompts[rng.randrange(12)] += "\twith a tab"
        assert load_prompts(write_file("a.txt", "\n".join(prompts))) == prompts, seed


def test_jsonl_records_with_missing_fields_are_read_or_dropped(write_file):
    for seed in range(50):
        rng = random.Random(seed)
        records = [
            {
                rng.choice([key, key.title()]): value
                for key, value in [("prompt", f"Q{index}"), ("response", f"A{index}"), ("label", index % 2)]
                if rng.random() < 0.8
            }
            | {"id": index}
            for index in range(30)
        ]
        labelled = read_labelled(write_file("a.jsonl", records), DataConfig(), None)
        records = [{key.lower(): value for key, value in record.items()} for record in records]
        expected = [(r.get("prompt", ""), r["response"]) for r in records if {"response", "label"} <= set(r)]
        assert (labelled.exchanges, labelled.dropped_count) == (expected, 30 - len(expected)), seed


@pytest.mark.parametrize("closing_quote", ["", '"'])
def test_unclosed_csv_quote_error_names_line(write_file, closing_quote):
    rows = [(str(index % 2), f"row {index}") for index in range(1, 101)]
    rows[9], rows[19] = ("0", '"row 10'), ("0", f"row 20{closing_quote}")
    with pytest.raises(UserError, match=r"line 11, .* quote"):
        load_labelled(write_file("a.csv", join_rows([("label", "text"), *rows], ",")))


def test_space_after_closing_quote_is_accepted(write_file):
    assert load_labelled(write_file("a.csv", 'text, label\n"a, b" , 1\nc, 0\n'))[0] == [
        ("1", "a, b"),
        ("0", "c"),
    ]


def test_tsv_quoting_is_inferred_at_the_first_quote(write_file):
    rows = [*build_rows("labelled", 2100), ("1", 'two\n"lines"'), ("0", "last")]
    assert load_labelled(write_file("a.tsv", format_csv(rows, delimiter="\t"))) == (rows, 0)


@pytest.mark.parametrize("padded_count", [40, 60])
def test_trailing_tabs_lose_no_pairs(write_file, padded_count):
    rows = [(*pair, "") if index < padded_count else pair for index, pair in enumerate(SENTENCE_PAIRS)]
    assert load_pairs(write_file("a.tsv", join_rows(rows)))[:2] == (SENTENCE_PAIRS, 0)


def test_incomplete_leading_rows_are_counted(write_file):
    content = join_rows([("No translation.",), ("Nor here.", ""), *SENTENCE_PAIRS])
    assert load_pairs(write_file("a.tsv", content))[:2] == (SENTENCE_PAIRS, 2)


@pytest.mark.parametrize(
    "rows",
    [
        [("Thank you", "Danke"), *SENTENCE_PAIRS],
        [("Good morning", "Guten Morgen"), *SENTENCE_PAIRS],
        [("Hello", "Hallo"), ("Thanks", "Danke"), ("Good night", "Gute Nacht")],
        [("cat", "katze"), ("horse", "pferd"), ("bird", "vogel")],
    ],
)
def test_short_first_pair_is_not_header(write_file, rows):
    assert load_pairs(write_file("a.tsv", join_rows(rows))) == (rows, 0, ["first", "second"])


@pytest.mark.parametrize(
    "header",
    [
        ("English", "Klingon"),
        ("English", "日本語"),
        ("eng_Latn", "deu_Latn"),
        ("source", "target"),
        ("sentence1", "sentence2"),
        ("English words/sentences", "French words/sentences"),
        ("klingon", "elvish"),
    ],
)
def test_header_sets_language_names(write_file, header):
    content = join_rows([("My pairs",), header, *SENTENCE_PAIRS[:50], header, *SENTENCE_PAIRS[50:]])
    assert load_pairs(write_file("a.tsv", content)) == (SENTENCE_PAIRS, 0, [name.lower() for name in header])


def test_ambiguous_header_is_rejected(write_file):
    with pytest.raises(UserError, match="line 1, has 'Hello' and 'Hallo'"):
        load_pairs(write_file("a.tsv", join_rows([("Hello", "Hallo"), *SENTENCE_PAIRS])))
    with pytest.raises(UserError, match="line 1, has 'review' and 'mood'"):
        load_labelled(write_file("a.csv", "review,mood\nA b.,joy\nC d.,anger\nE f.,joy\nG h.,anger\n"), "joy")
    with pytest.raises(UserError, match="line 1, has 'question'"):
        load_prompts(write_file("a.csv", "question\nWhy not?\nHow so?\n"))


def test_cell_equal_to_column_name_is_not_header(write_file):
    rows = [("0", "apple"), ("1", "school"), ("1", "class"), ("0", "pear")]
    assert load_labelled(write_file("a.tsv", join_rows(rows))) == (rows, 0)


def test_header_with_one_known_column_is_detected(write_file):
    content = "review,label\nA b.,joy\nC d.,anger\nE f.,joy\nG h.,anger\n"
    assert len(load_labelled(write_file("a.csv", content), "joy")[0]) == 4


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", [{"prompt": "One"}, {"question": "Two"}]),
        ("a.tsv", "id\tprompt\nthe rest of a prompt\n2\tTwo\n"),
    ],
)
def test_missing_prompt_column_is_rejected(write_file, name, content):
    with pytest.raises(UserError, match="line 2, has no 'prompt'"):
        load_prompts(write_file(name, content))


def test_chat_messages_are_not_stringified(write_file):
    message = {"role": "user", "content": "Hello"}
    assert load_prompts(write_file("a.jsonl", [{"prompt": [message], "tags": ["a"]}])) == ["Hello"]
    with pytest.raises(UserError, match="line 2, has a list of 2 chat messages"):
        load_prompts(write_file("a.jsonl", [{"prompt": "Hi"}, {"prompt": [message, message]}]))
    with pytest.raises(UserError, match="line 1, has a JSON list"):
        load_labelled(write_file("a.jsonl", [{"text": ["a", "b"], "label": 1}]))
    path = write_file("a.jsonl", [{"source": [message], "target": "Bye", "answer": "a", "foil": "b"}])
    assert read_task_pairs(path, "utf-8", np.random.default_rng(0))[0][0].source == "Hello"


def test_questions_with_same_stem_are_not_deduplicated(write_file):
    records = [
        {"question": "Which is true?", "choices": list(text), "answer": 0} for text in ["abcd", "efgh"]
    ]
    config = TaskConfig(name="multiple_choice", data=write_file("a.jsonl", records * 2))
    assert len(list(multiple_choice.iterate_pairs(config, DataConfig(), None, np.random.default_rng(0)))) == 2
