"""A user's file as lines or JSON records, streamed, with a limit on each."""

import contextlib
import gzip
import io
import json
import zlib
from collections.abc import Iterable, Iterator
from typing import IO, Any

from etils import epath

from sae_jax.errors import UserError, get_first_line

MAX_LINE_LENGTH = 2**26
"""Maximum line length, in characters."""


@contextlib.contextmanager
def open_binary(path: epath.Path) -> Iterator[IO[bytes]]:
    try:
        with path.open("rb") as raw, _open_decompressed(path, raw) as file:
            yield file
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UserError(f"{path} is not a whole gzip file: {get_first_line(error)}") from error


def _open_decompressed(path: epath.Path, raw: IO[bytes]) -> Any:
    return gzip.open(raw) if path.suffix.lower() == ".gz" else contextlib.nullcontext(raw)


def read_lines(path: epath.Path, file: Any, encoding: str) -> Iterator[str]:
    try:
        text = io.TextIOWrapper(file, encoding)
        while line := text.readline(MAX_LINE_LENGTH + 1):
            if len(line) > MAX_LINE_LENGTH:
                raise UserError(
                    f"{path} has a line of over {MAX_LINE_LENGTH:,} characters: put one document on each"
                )
            yield line
    except (UnicodeError, LookupError) as error:
        raise UserError(
            f"cannot read {path} as {encoding}: set data.encoding ({get_first_line(error)})"
        ) from error


def read_line_range(file: IO[bytes], start: int, end: int) -> tuple[int, bytes]:
    """Return the whole lines that start at bytes `start` to `end`, and the offset of the first."""
    start, end = (offset and _find_line_start(file, offset) for offset in (start, end))
    file.seek(start)
    return start, file.read(end - start)


def _find_line_start(file: IO[bytes], offset: int) -> int:
    """Return the first offset from `offset` on that follows a line break or the file's end."""
    file.seek(offset - 1)
    # Latin-1 has one character per byte, and the wrapper knows all three kinds of line break.
    text = io.TextIOWrapper(file, "latin-1", newline="")
    remainder = text.readline(4 * MAX_LINE_LENGTH + 2)
    text.detach()
    return offset - 1 + len(remainder)


def parse_json_lines(path: epath.PathLike, lines: Iterable[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the location and the parsed object of each non-empty line."""
    for line_number, line in enumerate(lines, start=1):
        if line.isspace():
            continue
        location = f"{path}, line {line_number}"
        try:
            record = json.loads(line)
        except ValueError as error:
            raise UserError(f"{location}, is not JSON: JSONL has one object on each line") from error
        if not isinstance(record, dict):
            raise UserError(f"{location}, is not an object: JSONL has one on each line")
        if record:
            yield location, record
