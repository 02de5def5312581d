import csv
import gzip
import io
import json

import pytest

from sae_jax.config.schema import DataConfig
from sae_jax.data.corpora import parse_corpora
from sae_jax.data.documents import read_documents
from sae_jax.data.prompts import read_labelled, read_pairs, read_prompts
from sae_jax.data.tables import format_csv
from sae_jax.errors import UserError

ROWS = [
    ("Go.", "行け。"),
    ('"Wait," she said; he left.', "「待って」"),
    ('"No.', "いや、違う。"),
    ("Yes, sir.", "はい。"),
]


def format_delimited(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def format_unquoted(rows):
    return "".join("\t".join(row) + "\n" for row in rows)


ROWS_WITH_HEADER = [("en", "ja"), *ROWS]
PAIR_FILES = {
    "plain.tsv": format_unquoted(ROWS_WITH_HEADER),
    "windows.TSV": "\ufeff" + format_unquoted([("EN", "JA"), *ROWS]).replace("\n", "\r\n\r\n"),
    "title.tsv": "My pairs, 2026\n\n" + format_unquoted(ROWS_WITH_HEADER),
    "excel.txt": format_delimited(ROWS_WITH_HEADER, delimiter="\t"),
    "plain.csv": format_delimited(ROWS_WITH_HEADER),
    "excel.csv": "sep=;\n"
    + format_delimited([("My pairs", ""), ("", ""), *ROWS_WITH_HEADER, ("", "")], delimiter=";"),
    "indexed.csv": format_delimited([("", "en", "ja"), *((index, *row) for index, row in enumerate(ROWS))]),
    "records.jsonl": "\n".join(json.dumps({"id": 7, "en": en, "ja": ja}) for en, ja in ROWS),
    "nested.jsonl": "\n".join(json.dumps({"translation": {"en": en, "ja": ja}}) for en, ja in ROWS),
    "anki.txt": format_unquoted((*row, "CC-BY 2.0 (France) Attribution: tatoeba.org #1") for row in ROWS),
    "tatoeba.tsv": format_unquoted(("12", en, "34", ja) for en, ja in ROWS),
}


@pytest.mark.parametrize("name", PAIR_FILES)
@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_read_pairs_supports_common_formats(tmp_path, name, suffix):
    path = tmp_path / (name + suffix)
    path.write_bytes((gzip.compress if suffix else bytes)(PAIR_FILES[name].encode()))
    pairs = read_pairs(str(path), "utf-8-sig", 100)
    assert list(zip(*pairs.sentences.values(), strict=True)) == ROWS
    assert list(pairs.sentences) == (
        ["first", "second"] if name in ("anki.txt", "tatoeba.tsv") else ["en", "ja"]
    )


def test_pairs_are_deduplicated_by_sentence(tmp_path):
    (tmp_path / "a.tsv").write_text(
        format_unquoted([*ROWS_WITH_HEADER, ("Go.", "行って。"), ("Leave.", "行け。"), ("Alone.", "")])
    )
    pairs = read_pairs(str(tmp_path / "a.tsv"), "utf-8", 100)
    assert (len(pairs), pairs.dropped_count) == (4, 3)


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ("", "no rows"),
        ("One.\nTwo.\n", "needs 2 columns"),
        ("en,de,fr\nA cat.,Eine Katze.,Un chat.\n", "3 columns of text"),
        ("en,de\nA cat.,Eine Katze.\nYes, sir.,Ja.\nA dog.,Ein Hund.\n", "line 3, has 3 cells"),
    ],
)
def test_ambiguous_pairs_error_names_cause(tmp_path, content, expected_message):
    (tmp_path / "a.csv").write_text(content)
    with pytest.raises(UserError, match=expected_message):
        read_pairs(str(tmp_path / "a.csv"), "utf-8", 100)


@pytest.mark.parametrize(
    ("name", "content", "positive"),
    [
        ("a.tsv", "sentence\tlabel\tsplit\nGood, very.\t1\tdev\nBad.\t0\tdev\nFine.\t1\ttest\n", None),
        ("a.csv", "Label;Text\nTRUE;Good, very.\nFALSE;Bad.\nTRUE;Fine.\n;No label.\n", None),
        ("a.tsv", "Good, very.\tjoy\nBad.\tanger\nFine.\tJoy\n", "joy"),
        (
            "a.jsonl",
            "\n".join(
                json.dumps({"text": t, "label": t != "Bad."})
                for t in ["Good, very.", "Bad.", "Fine.", "Bad."]
            ),
            None,
        ),
    ],
)
def test_labelled_texts(tmp_path, name, content, positive):
    (tmp_path / name).write_text(content)
    concept = read_labelled(str(tmp_path / name), DataConfig(), positive)
    assert (concept.texts, concept.labels) == (["Good, very.", "Bad.", "Fine."], [True, False, True])


def test_ambiguous_positive_label_is_rejected(tmp_path):
    (tmp_path / "a.csv").write_text("text,label\na,cat\nb,dog\n")
    with pytest.raises(UserError, match=r"cat, dog.*--config.positive"):
        read_labelled(str(tmp_path / "a.csv"), DataConfig(), None)


PROMPTS = ['"Well, then," he said', "One, two; three"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "\r\n\r\n".join(PROMPTS)),
        ("a.csv", format_delimited([["Prompt"], *([prompt] for prompt in PROMPTS)])),
        ("a.csv", format_delimited([["id", "text"], *enumerate(PROMPTS)], delimiter=";")),
        ("a.jsonl", "\n".join(json.dumps({"prompt": prompt}) for prompt in PROMPTS)),
    ],
)
def test_prompts(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    assert list(read_prompts(str(tmp_path / name), DataConfig())) == PROMPTS


def test_format_csv_escapes_formulas():
    csv_text = format_csv([{"=name": text, "r": -0.5} for text in ["=1+1", " @x", "-a", "契約"]]).decode(
        "utf-8-sig"
    )
    assert list(csv.reader(io.StringIO(csv_text))) == [
        ["'=name", "r"],
        *([text, "-0.5"] for text in ["'=1+1", "' @x", "'-a", "契約"]),
    ]


@pytest.mark.parametrize("cell", ["two\nlines", "a\ttab", 'a "quote"'])
def test_quoted_tsv_cell_is_preserved(tmp_path, cell):
    with open(tmp_path / "a.tsv", "w", newline="") as file:
        csv.writer(file, "excel-tab").writerows([("text", "label"), (cell, 1), ("b", 0), ("c", 0)])
    assert read_labelled(str(tmp_path / "a.tsv"), DataConfig(), None).texts == [cell, "b", "c"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        (
            "a.csv",
            '\ufeffMy texts;;\r\n;;\r\nToday;;\r\nid;TEXT;year\r\n1;"one; two";1999\r\n2;"""three";2001\r\n',
        ),
        ("a.tsv", 'id\tSentence\n1\tone; two\n\n2\t"three\n'),
        ("a.tsv", 'My texts\n\ntext\none; two\n"three\n'),
    ],
)
def test_table_loads_as_corpus(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    assert list(read_documents(parse_corpora("data.train", str(tmp_path / name))[0], DataConfig())) == [
        "one; two",
        '"three',
    ]


def test_overlong_prompt_error_names_line(tmp_path):
    (tmp_path / "a.txt").write_text(f"short\n{'x' * (2**20 + 1)}\n")
    with pytest.raises(UserError, match="line 2, has a text of 1,048,577"):
        list(read_prompts(str(tmp_path / "a.txt"), DataConfig()))


def test_stray_quotes_do_not_merge_rows(tmp_path):
    (tmp_path / "a.tsv").write_text('My texts\ntext\tlabel\n"one\t1\ntwo\t0\nthree"\t0\n')
    assert read_labelled(str(tmp_path / "a.tsv"), DataConfig(), None).texts == ['"one', "two", 'three"']
