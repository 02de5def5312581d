"""Translation pairs, labelled texts and prompts, from the rows of a user's table."""

import collections
import dataclasses
import functools
import itertools
import operator
import re
from collections.abc import Iterator, Sequence

from etils import epath

from sae_jax.config.schema import DataConfig
from sae_jax.data.listing import get_format
from sae_jax.data.pair_header import is_language_header, is_unlisted_header
from sae_jax.data.reservoir import sample_items
from sae_jax.data.tables import MAX_FULL_TITLE_ROWS, Row, Table, find_column, is_json, read_table
from sae_jax.errors import UserError
from sae_jax.runtime import files

TEXT_COLUMNS, LABEL_COLUMNS = ("text", "sentence", "prompt"), ("label", "class")
POSITIVE_LABELS = {"1", "1.0", "true", "yes", "positive", "pos", "unsafe"}
SAFE, NEGATIVE_LABELS = "is_safe", {"0", "0.0", "false", "no"}
SAMPLE_ROW_COUNT = 200
PAIR_OVERSAMPLING = 4
MAX_PROMPT_LENGTH = 2**20
"""Maximum characters in a prompt, a sentence of a pair or a labelled text."""
_NOT_A_SENTENCE = re.compile(r"[\d\s.,]*|CC[- ]BY.*|[a-z]{3}")
"""An id, Anki's attribution, or Tatoeba's code for a language."""


@dataclasses.dataclass(frozen=True)
class Pairs:
    sentences: dict[str, list[str]]
    """Aligned lists of sentences, by language."""
    dropped_count: int = 0
    """Rows that lack a side, or repeat a sentence of an earlier pair."""

    def __len__(self) -> int:
        return len(next(iter(self.sentences.values())))


@dataclasses.dataclass(frozen=True)
class LabelledTable:
    exchanges: list[tuple[str, str]]
    """Each a prompt, which may be empty, and the text that follows it."""
    labels: list[bool]
    dropped_count: int = 0
    """Rows that lack a text or a label, or repeat a text."""
    is_harm: bool = False

    @functools.cached_property
    def texts(self) -> list[str]:
        return [f"{prompt}\n{text}" if prompt else text for prompt, text in self.exchanges]

    @functools.cached_property
    def groups(self) -> list[str]:
        """Each row's prompt, or its text if it has none. Rows that share one stay on one side of a split."""
        return [prompt or text for prompt, text in self.exchanges]

    def list_parts(self) -> list[str]:
        """Return each text, prompt and response, since a later command may be given any of them alone."""
        return [*self.texts, *filter(None, itertools.chain.from_iterable(self.exchanges))]

    def select_rows(self, rows: Sequence[int]) -> LabelledTable:
        return dataclasses.replace(
            self,
            exchanges=[self.exchanges[index] for index in rows],
            labels=[self.labels[index] for index in rows],
        )


def read_pairs(name: str, encoding: str, max_count: int) -> Pairs:
    """Sample up to `max_count` pairs from the whole file, with no sentence in two of them."""
    path = files.resolve_path(name)
    header, rows, titles = read_table(path, encoding, 2, is_language_header)
    sample = list(itertools.islice(rows, SAMPLE_ROW_COUNT))
    if not sample:
        raise UserError(f"{path} has no pairs")
    columns = _find_sentence_columns(path, sample, header is not None)
    for title in titles:
        if header and all(column < len(title.cells) and _is_sentence(title, column) for column in columns):
            raise UserError(f"{title.location}, may be a title or a pair: start the file with its header")
    if header is None:
        index = next(
            (index for index, row in enumerate(sample) if all(row.cells[column] for column in columns)), 0
        )
        names, *pairs = ([row.cells[column] for column in columns] for row in sample[index:])
        if index <= MAX_FULL_TITLE_ROWS and is_unlisted_header(sample[index].location, names, pairs):
            header, sample = sample[index], sample[index + 1 :]
    languages = [header.cells[column].lower() for column in columns] if header else []
    if len(set(languages) - {""}) != 2:
        languages = ["first", "second"]
    complete_count = incomplete_count = 0

    def read_complete_pairs() -> Iterator[tuple[str, str]]:
        nonlocal complete_count, incomplete_count
        for row in itertools.chain(sample, rows):
            if header and row.cells == header.cells:
                continue
            first, second = (check_text_length(row.location, row.get_text(column)) for column in columns)
            if first and second:
                complete_count += 1
                yield first, second
            else:
                incomplete_count += 1

    # Oversampled, since some candidates repeat a sentence in the second language.
    candidates = sample_items(read_complete_pairs(), PAIR_OVERSAMPLING * max_count, operator.itemgetter(0))
    first_by_second: dict[str, str] = {}
    for first, second in candidates:
        first_by_second.setdefault(second, first)
    if not first_by_second:
        raise UserError(f"{path} has no pairs")
    is_exhaustive = len(candidates) < PAIR_OVERSAMPLING * max_count
    dropped_count = (
        incomplete_count + (complete_count if is_exhaustive else len(candidates)) - len(first_by_second)
    )
    seconds, firsts = zip(
        *sample_items(first_by_second.items(), max_count, operator.itemgetter(1)), strict=True
    )
    return Pairs(dict(zip(languages, (list(firsts), list(seconds)), strict=True)), dropped_count)


def read_labelled(name: str, data: DataConfig, positive: str | None) -> LabelledTable:
    """Read labelled texts. With prompt and response columns, as in BeaverTails, a text joins both.

    With an `is_safe` column, the unsafe rows are positive.
    """
    path = files.resolve_path(name)
    text_names, label_names = (data.column.lower(), *TEXT_COLUMNS), (*LABEL_COLUMNS, SAFE)

    def is_header(cells: Sequence[str]) -> bool:
        return bool({*text_names, "response"} & set(cells) and set(label_names) & set(cells))

    header, body, _ = read_table(path, data.encoding, 2, is_header)
    rows = list(body)
    prompt = None
    if header is None and len(rows[0].cells) == 2:
        header, rows, text, label = _infer_labelled_columns(rows, text_names, label_names)
    else:
        header = header or rows[0]
        text_column, label_column = find_column(header, text_names), find_column(header, label_names)
        prompt, response = (find_column(header, [column]) for column in ("prompt", "response"))
        if response is not None and text_column in (prompt, None):
            text_column = response
        else:
            prompt = None
        if text_column is None or label_column is None:
            raise UserError(
                f"{path} needs columns named text and label; it has {', '.join(header.cells)[:200]}"
            )
        text, label = text_column, label_column
    is_harm = header is not None and label == find_column(header, [SAFE])
    labels_by_exchange: dict[tuple[str, str], str] = {}
    for row in rows:
        if row.get_text(text) and row.get_text(label):
            prefix = "" if prompt is None else row.get_text(prompt)
            exchange = (
                check_text_length(row.location, prefix),
                check_text_length(row.location, row.get_text(text)),
            )
            labels_by_exchange.setdefault(exchange, row.get_text(label).lower())
    distinct_labels = set(labels_by_exchange.values())
    positive_labels = distinct_labels & (
        {positive.strip().lower()} if positive else NEGATIVE_LABELS if is_harm else POSITIVE_LABELS
    )
    if (
        not positive_labels
        or positive_labels == distinct_labels
        or (positive is None and len(distinct_labels) > 2)
    ):
        examples = ", ".join(sorted(distinct_labels)[:8])[:200]
        raise UserError(
            f"{path} has the labels {examples}: it needs two or more, and one set as --config.positive"
        )
    return LabelledTable(
        list(labels_by_exchange),
        [row_label in positive_labels for row_label in labels_by_exchange.values()],
        len(rows) - len(labels_by_exchange),
        is_harm,
    )


def read_prompts(name: str, data: DataConfig) -> Iterator[str]:
    return (
        check_text_length(location, text)
        for location, text in read_text_cells(files.resolve_path(name), data)
        if text
    )


def sample_prompts(name: str, data: DataConfig, count: int) -> list[str]:
    """Sample up to `count` distinct prompts from the whole file."""
    return sample_items(read_prompts(name, data), count, str)


def read_text_table(path: epath.Path, data: DataConfig) -> Table:
    """Read a table whose header, if it has one, names a column of text."""
    names = {data.column.lower(), *TEXT_COLUMNS}
    return read_table(path, data.encoding, 1, lambda cells: not names.isdisjoint(cells))


def read_text_cells(path: epath.Path, data: DataConfig) -> Iterator[tuple[str, str]]:
    """Yield each row's location and text, from a table's text column or from plain lines."""
    header, rows, _ = read_text_table(path, data)
    column = find_column(header, (data.column, *TEXT_COLUMNS)) if header else None
    sample = list(itertools.islice(rows, SAMPLE_ROW_COUNT))
    if column is None and (header or len(sample[0].cells) > 1):
        raise UserError(f"{path} has no column named prompt or text: set data.column")
    if column is None and get_format(path) == "table":
        _reject_unknown_header(sample)

    def get_cell(row: Row) -> tuple[str, str]:
        # An editor may trim the separator after an id whose text is empty.
        if header and column in row.absent_columns and (is_json(path) or _is_sentence(row, 0)):
            raise UserError(f"{row.location}, has no {header.cells[column]!r}: add it, or remove the line")
        return row.location, row.get_text(column or 0)

    return map(get_cell, itertools.chain(sample, rows))


def _reject_unknown_header(rows: Sequence[Row]) -> None:
    """Refuse a single column that starts with one lower-case word above sentences."""
    name, *texts = (row.cells[0] for row in rows)
    if re.fullmatch(r"[a-z_]+", name) and texts and all(" " in text for text in texts):
        raise UserError(
            f"{rows[0].location}, has {name!r}, which may be a header or a text: "
            f"set data.column to {name}, or add the header prompt above it"
        )


def _is_sentence(row: Row, column: int) -> bool:
    if column in row.nested_values:
        # A conversation, unlike a list of tags.
        value = row.nested_values[column]
        return isinstance(value, list) and any(isinstance(item, dict) and "role" in item for item in value)
    return not _NOT_A_SENTENCE.fullmatch(row.cells[column])


def _find_sentence_columns(path: epath.Path, rows: Sequence[Row], has_header: bool) -> list[int]:
    """Return the two columns in which most rows have a sentence, ignoring rows with one cell."""
    rows = [row for row in rows if sum(map(bool, row.cells)) + len(row.nested_values) > 1] or rows
    rows = rows if has_header else rows[1:] or rows
    columns = [
        column
        for column in range(len(rows[0].cells))
        if 2 * sum(_is_sentence(row, column) for row in rows) > len(rows)
    ]
    if len(columns) != 2:
        raise UserError(f"{path} has {len(columns)} columns of text, and pairs need 2")
    return columns


def _infer_labelled_columns(
    rows: list[Row], text_names: Sequence[str], label_names: Sequence[str]
) -> tuple[Row | None, list[Row], int, int]:
    """Return the header, the rows, and the text and label columns of two columns that are not both named."""
    # The labels are the column with fewer distinct values.
    label, text = sorted((0, 1), key=lambda column: len({row.cells[column].lower() for row in rows}))
    label_counts = collections.Counter(row.cells[label].lower() for row in rows if all(row.cells))
    for index, row in enumerate(rows[: MAX_FULL_TITLE_ROWS + 1]):
        text_name, label_name = row.cells[text].lower(), row.cells[label].lower()
        if not all(row.cells):
            continue
        if label_counts[label_name] == 1 and len(label_counts) > 2:
            if text_name in text_names or label_name in label_names:
                return row, rows[index + 1 :], text, label
            if text_name.isidentifier() and label_name.isidentifier():
                raise UserError(
                    f"{row.location}, has {text_name!r} and {label_name!r}, which may be a header or a row: "
                    "start the file with a header that names the columns text and label"
                )
        break
    return None, rows, text, label


def check_text_length(location: str, text: str) -> str:
    if len(text) > MAX_PROMPT_LENGTH:
        raise UserError(
            f"{location}, has a text of {len(text):,} characters, and the limit is {MAX_PROMPT_LENGTH:,}"
        )
    return text
