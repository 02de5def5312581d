"""Splits the lines of a CSV or TSV file into cells. A stray quote never joins rows."""

import collections
import csv
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from etils import epath

from sae_jax.data.lines import MAX_LINE_LENGTH
from sae_jax.errors import UserError, get_first_line

SAMPLE_LINE_COUNT = 2000
"""Lines from which a file's separator, quoting and width are inferred."""
MAX_TITLE_LINES = 50
_QUOTED_CELL = re.compile(r'"(?:[^"]++|"")*+"')
_TSV_CELL = re.compile(rf'{_QUOTED_CELL.pattern}(?![^\t\n])|"(?:[^"]++|"")*+\Z|[^\t\n]+')
_DIRECTIVE = re.compile(
    r'"?sep=.{0,2}[,;\t]*$|#(separator|html|tags|columns|deck|notetype|\w+ column):', re.I
)
"""What Excel and Anki write at the top of a file."""
_QUOTE_HINT = 'put quotes around the whole cell, and write a quote inside it as ""'

type HeaderPredicate = Callable[[Sequence[str]], bool]
"""Takes a row's cells in lower case."""


class Record(NamedTuple):
    line_number: int
    cells: list[str]
    lines: Sequence[str]
    """The physical lines, of which there are several if a quoted cell has a line break."""


def parse_records(
    path: epath.Path, lines: Iterator[str], min_columns: int, is_header: HeaderPredicate
) -> Iterator[Record]:
    """Yield every record that has a non-empty cell."""
    csv.field_size_limit(MAX_LINE_LENGTH)
    sample = list(itertools.islice(lines, SAMPLE_LINE_COUNT))
    for index, _ in enumerate(list(itertools.takewhile(_DIRECTIVE.match, sample))):
        sample[index] = "\n"
    nonblank_lines = [line for line in sample if line.strip()]
    separator = _infer_separator(path, nonblank_lines, min_columns, is_header)
    lines = itertools.chain(sample, lines)
    if separator is None:
        records = _parse_plain_lines(lines, nonblank_lines)
    elif separator == "\t":
        records = _reject_joined_rows(path, _parse_tsv(path, lines), "\t")
    else:
        # A comma before a space is prose, except in a file that writes its separators so.
        unspaced = rf"{re.escape(separator)}(?! )"
        is_spaced = 2 * sum(bool(re.search(unspaced, line)) for line in nonblank_lines) <= len(
            nonblank_lines
        ) and all(f"{separator} " in line for line in nonblank_lines[:1])
        pattern = re.escape(separator) if is_spaced else unspaced
        records = _reject_joined_rows(path, _parse_quoted(path, lines, separator, 1), pattern)
    return (record for record in records if any(record.cells))


def _infer_separator(
    path: epath.Path, lines: Sequence[str], min_columns: int, is_header: HeaderPredicate
) -> str | None:
    """Return the header's separator, else the one that gives most lines one width. None for plain lines."""
    suffix = path.name.lower().removesuffix(".gz").rpartition(".")[2]
    is_plain = min_columns == 1 and suffix not in ("csv", "tsv")

    def split_line(line: str, separator: str) -> list[str]:
        return next(csv.reader([line], delimiter=separator, skipinitialspace=separator != "\t"))

    def has_header(separator: str, min_cells: int) -> bool:
        rows = (split_line(line, separator) for line in lines[: 1 if is_plain else MAX_TITLE_LINES])
        return any(
            len(row) >= min_cells and is_header([cell.strip().lower() for cell in row]) for row in rows
        )

    def count_even_rows(separator: str) -> tuple[int, int]:
        # Also line by line, since one stray quote would hide all later rows.
        parses = csv.reader(lines, delimiter=separator), (split_line(line, separator) for line in lines)
        counts = (item for rows in parses for item in collections.Counter(map(len, rows)).items())
        return max(((count, width) for width, count in counts if width > 1), default=(0, 0))

    tab_count = sum("\t" in line.strip(" ") for line in lines)
    if is_plain:
        return (
            "\t"
            if has_header("\t", 2) or 2 * sum("\t" in line.strip() for line in lines) > len(lines)
            else None
        )
    if has_header("\t", 2) or (suffix == "tsv" and (tab_count or min_columns == 1)):
        return "\t"
    if suffix != "csv" and 2 * tab_count > len(lines):
        return "\t"
    with_header = [separator for separator in ",;|" if has_header(separator, 2)]
    if not with_header and 2 * tab_count > len(lines):
        return "\t"
    if not with_header and has_header(",", 1) and not count_even_rows(",")[0]:
        return ","
    return max(with_header or ",;|", key=count_even_rows)


def _parse_plain_lines(lines: Iterable[str], sample: Sequence[str]) -> Iterator[Record]:
    """One cell per line, which is unquoted only if a spreadsheet quoted the file."""
    quoted = [line.strip() for line in sample if '"' in line]
    is_quoted = all(map(_QUOTED_CELL.fullmatch, quoted)) and (
        len(quoted) == len(sample) or any('""' in line for line in quoted)
    )
    for line_number, line in enumerate(lines, start=1):
        text = line.strip()
        if is_quoted and _QUOTED_CELL.fullmatch(text):
            text = text[1:-1].replace('""', '"').strip()
        yield Record(line_number, [text], [line])


def _parse_tsv(path: epath.Path, lines: Iterator[str]) -> Iterator[Record]:
    """Quotes are text, as in Tatoeba's files, unless the lines from the first quote are a spreadsheet's."""

    def split_line(line_number: int, line: str) -> Record:
        return Record(line_number, [cell.strip() for cell in line.split("\t")], [line])

    tab_counts: set[int] = set()
    for line_number, line in enumerate(lines, start=1):
        if '"' in line:
            sample = [line, *itertools.islice(lines, SAMPLE_LINE_COUNT - 1)]
            remaining = itertools.chain(sample, lines)
            if _is_quoted_tsv(sample, tab_counts):
                yield from _parse_quoted(path, remaining, "\t", line_number)
            else:
                yield from itertools.starmap(split_line, enumerate(remaining, start=line_number))
            return
        if line.strip():
            tab_counts.add(line.count("\t"))
        yield split_line(line_number, line)


def _is_quoted_tsv(sample: Sequence[str], earlier_tab_counts: set[int]) -> bool:
    """Whether the cells that needed their quotes are at least as many as those with a stray quote."""
    cells = _TSV_CELL.findall("".join(sample))
    # A full sample may end inside a quoted cell.
    cells = cells[: -1 if len(sample) == SAMPLE_LINE_COUNT else None]
    quoted = [cell for cell in cells if _QUOTED_CELL.fullmatch(cell)]
    stray_count = sum('"' in cell for cell in cells) - len(quoted)
    if not earlier_tab_counts and len(quoted) == len(cells) > 1:
        return True
    escaped_count = sum('""' in cell[1:-1] for cell in quoted)
    if stray_count:
        return escaped_count >= stray_count
    # A quoted span with both tabs and line breaks is rows between two stray quotes, not a cell.
    is_ragged = len(earlier_tab_counts | {line.count("\t") for line in sample if line.strip()}) > 1
    return (
        escaped_count > 0
        or (is_ragged and any(("\t" in cell) != ("\n" in cell) for cell in quoted))
        or _is_column_quoted(sample)
    )


def _is_column_quoted(sample: Sequence[str]) -> bool:
    """Whether each of several lines quotes the same cells, as writers do that quote all text."""
    layouts = [
        tuple(bool(_QUOTED_CELL.fullmatch(cell)) for cell in line.rstrip("\n").split("\t"))
        for line in sample[1:]
        if line.strip()
    ]
    return len(layouts) > 1 and len(set(layouts)) == 1 and any(layouts[0])


def _parse_quoted(
    path: epath.Path, lines: Iterable[str], separator: str, line_number: int
) -> Iterator[Record]:
    """Parse with `csv`, whose strict mode would also refuse a space after a closing quote."""
    padding, delimiter = "" if separator == "\t" else " *+", re.escape(separator)
    cell = rf'{padding}(?:{_QUOTED_CELL.pattern} *+|(?!")[^{delimiter}\n]*+)'
    valid_record = re.compile(rf"{cell}(?:{delimiter}{cell})*+\n?")
    consumed: list[str] = []

    def track_lines() -> Iterator[str]:
        for line in lines:
            consumed.append(line)
            yield line

    try:
        for cells in csv.reader(track_lines(), delimiter=separator, skipinitialspace=separator != "\t"):
            text = "".join(consumed)
            if '"' in text and not valid_record.fullmatch(text):
                raise UserError(
                    f"{path}, line {line_number}, has a quote that does not close at the end of its cell: "
                    f"{_QUOTE_HINT}"
                )
            yield Record(line_number, [cell.strip() for cell in cells], tuple(consumed))
            line_number += len(consumed)
            consumed.clear()
    except csv.Error as error:
        raise UserError(f"{path}, line {line_number}: {get_first_line(error)}") from error


def _reject_joined_rows(
    path: epath.Path, records: Iterator[Record], separator_pattern: str
) -> Iterator[Record]:
    """Refuse a multi-line record whose lines are rows by themselves: two stray quotes parse as one cell."""

    def is_row(line: str, width: int) -> bool:
        variants = line, line.rstrip(",;|\t\n")
        return any(len(re.findall(separator_pattern, variant)) == width - 1 for variant in variants)

    def is_ambiguous(record: Record) -> bool:
        lines = [line for line in record.lines if line.strip()]
        width = max((index + 1 for index, cell in enumerate(record.cells) if cell), default=0)
        return (
            len(record.cells) > 1
            and 2 * sum(is_row(line, max(width, 2)) or is_row(line, len(record.cells)) for line in lines)
            > len(lines)
            > 1
        )

    sample = list(itertools.islice(records, SAMPLE_LINE_COUNT))
    # Where multi-line cells are usual, some look like rows by chance.
    balance = sum(-1 if is_ambiguous(record) else 1 for record in sample if len(record.lines) > 1)
    for record in itertools.chain(sample, records):
        if len(record.lines) > 1 and balance <= 0 and is_ambiguous(record):
            raise UserError(
                f"{path}, line {record.line_number}, opens a quote that closes on line "
                f"{record.line_number + len(record.lines) - 1}, over lines that look like rows: "
                f"{_QUOTE_HINT}, or use JSONL if they are one cell"
            )
        yield record
