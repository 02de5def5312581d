"""Rows of cells from TSV, CSV and JSONL as people save them, and CSV that is safe to open."""

import collections
import csv
import io
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from etils import epath

from sae_jax.data.delimited import MAX_TITLE_LINES, SAMPLE_LINE_COUNT, HeaderPredicate, parse_records
from sae_jax.data.lines import open_binary, parse_json_lines, read_lines
from sae_jax.data.listing import get_format
from sae_jax.errors import UserError
from sae_jax.runtime import files

MAX_FULL_TITLE_ROWS = 5
"""Rows above a header that are as wide as it is. A later match is data."""
MAX_FIELD_COUNT = 1024


class Row(NamedTuple):
    location: str
    cells: list[str]
    absent_columns: frozenset[int] = frozenset()
    """Padding in `cells`: the row ends before these columns, or the record lacks these fields."""
    nested_values: Mapping[int, Any] = {}
    """JSON lists and objects by column. Their cells are empty."""

    def get_text(self, column: int) -> str:
        if column in self.nested_values:
            return convert_to_text(self.nested_values[column], self.location).strip()
        return self.cells[column]


class Table(NamedTuple):
    header: Row | None
    rows: Iterator[Row]
    """All of one width. Without a header there is at least one."""
    titles: Sequence[Row] = ()
    """The rows above the header."""


def is_json(path: epath.Path) -> bool:
    return get_format(path) == "jsonl"


def read_table(path: epath.Path, encoding: str, min_columns: int, is_header: HeaderPredicate) -> Table:
    """Omit only empty rows, the header and the titles above it. The header of JSONL has all its fields."""
    if not path.exists() or path.is_dir():
        raise UserError(f"no file at {path}")
    if is_json(path):
        return _read_json_table(path, encoding)
    rows = _read_delimited_rows(path, encoding, min_columns, is_header)
    sample = list(itertools.islice(rows, SAMPLE_LINE_COUNT))
    if not sample:
        raise UserError(f"{path} has no rows")
    index = _find_header(path, sample, is_header)
    width = _infer_width(sample, min_columns) if index is None else len(sample[index].cells)
    if width < min_columns:
        raise UserError(f"{path} needs {min_columns} columns, separated by tabs, commas or semicolons")
    if index is None:
        return Table(None, (_resize_row(row, width) for row in itertools.chain(sample, rows)))
    header = sample[index]
    body = (_resize_row(row, width) for row in itertools.chain(sample[index + 1 :], rows))
    # Concatenated files repeat their header.
    return Table(header, (row for row in body if width == 1 or row.cells != header.cells), sample[:index])


def find_column(header: Row, names: Sequence[str]) -> int | None:
    """Return the index of the first of `names` that the header has, in any letter case."""
    cells = [cell.lower() for cell in header.cells]
    name = next((name.lower() for name in names if name.lower() in cells), None)
    if name is not None and cells.count(name) > 1:
        raise UserError(
            f"{header.location}, has {cells.count(name)} columns named {name}: rename all but one"
        )
    return None if name is None else cells.index(name)


def convert_to_text(value: Any, location: str) -> str:
    """Return a JSON scalar as text, or the content of a conversation that has one message."""
    match value:
        case None | []:
            return ""
        case [{"role": "user" | "assistant", "content": str(text) | [{"type": "text", "text": str(text)}]}]:
            return text
        case [{"role": _}, *_]:
            raise UserError(
                f"{location}, has a list of {len(value)} chat messages where text is expected: "
                "give a string, or one user message of text"
            )
        case list() | dict():
            kind = "list" if isinstance(value, list) else "object"
            raise UserError(f"{location}, has a JSON {kind} where text is expected: give a string")
    return str(value)


def read_records(
    name: str, encoding: str, required_columns: Sequence[str]
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each row's location and values by lower-case column name. JSON values are unconverted."""
    path = files.resolve_path(name)
    table = read_table(
        path, encoding, len(required_columns), lambda cells: set(required_columns) <= set(cells)
    )
    header = table.header or next(table.rows)
    columns = [cell.lower() for cell in header.cells]
    if missing := [column for column in required_columns if find_column(header, [column]) is None]:
        raise UserError(f"{path} has no column named {missing[0]}; it has {', '.join(columns)[:200]}")
    if is_json(path):
        return _read_json_records(path, encoding)
    return ((row.location, dict(zip(columns, row.cells, strict=True))) for row in table.rows)


def format_csv(rows: Sequence[dict[str, Any]]) -> bytes:
    """Encode `rows` as CSV, with a UTF-8 BOM for Excel and with spreadsheet formulas escaped."""

    def escape_formula(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(tuple("=+-@")) else cell

    text = io.StringIO()
    writer = csv.writer(text)
    for index, row in enumerate(rows):
        writer.writerows([map(escape_formula, row)] * (index == 0) + [map(escape_formula, row.values())])
    return text.getvalue().encode("utf-8-sig")


def _read_json_records(path: epath.Path, encoding: str) -> Iterator[tuple[str, dict[str, Any]]]:
    with open_binary(path) as file:
        for location, record in parse_json_lines(path, read_lines(path, file, encoding)):
            # The Hub's translation sets nest their two sentences.
            nested = record.get("translation")
            fields: dict[str, Any] = {}
            for key, value in (nested if isinstance(nested, dict) else record).items():
                fields.setdefault(key.strip().lower(), value)
            yield location, fields


def _read_json_table(path: epath.Path, encoding: str) -> Table:
    """Read the file twice, since any record may add a field."""
    keys: dict[str, None] = {}
    for location, record in _read_json_records(path, encoding):
        keys |= dict.fromkeys(record)
        if len(keys) > MAX_FIELD_COUNT:
            raise UserError(f"{location}, brings the file to over {MAX_FIELD_COUNT:,} distinct fields")
    if not keys:
        raise UserError(f"{path} has no rows")

    def build_row(location: str, record: dict[str, Any]) -> Row:
        values = [record.get(key) for key in keys]
        nested = {index: value for index, value in enumerate(values) if isinstance(value, list | dict)}
        cells = ["" if value is None or index in nested else str(value) for index, value in enumerate(values)]
        absent = frozenset(index for index, key in enumerate(keys) if key not in record)
        return Row(location, [cell.strip() for cell in cells], absent, nested)

    return Table(Row(str(path), list(keys)), itertools.starmap(build_row, _read_json_records(path, encoding)))


def _read_delimited_rows(
    path: epath.Path, encoding: str, min_columns: int, is_header: HeaderPredicate
) -> Iterator[Row]:
    with open_binary(path) as file:
        for record in parse_records(path, read_lines(path, file, encoding), min_columns, is_header):
            yield Row(f"{path}, line {record.line_number}", record.cells)


def _find_header(path: epath.Path, sample: Sequence[Row], is_header: HeaderPredicate) -> int | None:
    # In a file of plain lines there are no titles.
    is_plain = get_format(path) != "table" and all(len(row.cells) == 1 for row in sample)
    matches = [
        index
        for index, row in enumerate(sample[: 1 if is_plain else MAX_TITLE_LINES])
        if is_header([cell.lower() for cell in row.cells])
        and sum(sum(map(bool, title.cells)) >= len(row.cells) for title in sample[:index])
        <= MAX_FULL_TITLE_ROWS
    ]
    # A title may be a column's name by itself.
    return next((index for index in matches if sum(map(bool, sample[index].cells)) > 1), [*matches, None][0])


def _infer_width(sample: Sequence[Row], min_columns: int) -> int:
    """Return the most common width. Trailing empty cells count only if every row is padded alike."""
    rows = [row.cells for row in sample if len(row.cells) >= min_columns]
    widths = [max(min_columns, *(index + 1 for index, cell in enumerate(row) if cell)) for row in rows]
    if len(set(map(len, rows))) <= 1:
        return max(widths, default=0)
    return collections.Counter(reversed(widths)).most_common(1)[0][0]


def _resize_row(row: Row, width: int) -> Row:
    if len(row.cells) == width:
        return row
    if any(row.cells[width:]):
        raise UserError(
            f"{row.location}, has {len(row.cells)} cells where the others have {width}: quote its text"
        )
    return Row(row.location, [*row.cells, *[""] * width][:width], frozenset(range(len(row.cells), width)))
