"""The documents of a file or of a Hub data set, streamed."""

import importlib
import io
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO, Any

from etils import epath

from sae_jax.config.schema import DataConfig
from sae_jax.data.corpora import HUB, Corpus
from sae_jax.data.lines import open_binary, parse_json_lines, read_line_range, read_lines
from sae_jax.data.listing import get_format
from sae_jax.data.prompts import SAMPLE_ROW_COUNT, read_text_cells, read_text_table
from sae_jax.errors import UserError, get_first_line

HUB_OPEN_SHARD_COUNT, HUB_RESHARD_LIMIT = 16, 64

type Ranges = Sequence[tuple[int, int]]


def read_documents(corpus: Corpus, config: DataConfig) -> Iterator[str]:
    """Yield each line of a text file, or each record's text, less those that are empty."""
    if corpus.address.startswith(HUB):
        return _strip_texts(_read_hub_texts(corpus.address, config.column))
    return (document for path in list_data_files(corpus, config) for document in read_file(path, config))


def list_data_files(corpus: Corpus, config: DataConfig) -> list[epath.Path]:
    """Omit the tables that only describe a directory's other files."""
    other_files = (
        [path for path in corpus.paths if get_format(path) != "table"] if corpus.is_directory else []
    )
    names = {name for path in other_files for name in (path.name, path.name.partition(".")[0])}
    return [
        path
        for path in corpus.paths
        if not (names and get_format(path) == "table" and _is_index(path, config, names))
    ]


def read_file(path: epath.Path, config: DataConfig) -> Iterator[str]:
    if get_format(path) == "table":
        yield from _strip_texts(text for _, text in read_text_cells(path, config))
        return
    with open_binary(path) as file:
        if get_format(path) == "parquet":
            yield from _strip_texts(_read_parquet_texts(path, file, config.column, [(0, 1)], 1))
        else:
            yield from _strip_texts(_parse_lines(path, str(path), file, config))


def read_file_sample(path: epath.Path, config: DataConfig, is_selected: Callable[[], bool]) -> Iterator[str]:
    """Read the whole file, and call `is_selected` once for each line or row."""
    if get_format(path) != "jsonl":
        yield from (document for document in read_file(path, config) if is_selected())
        return
    with open_binary(path) as file:
        # Parsing is most of the cost. A blank line in place of the others keeps the line numbers.
        lines = (line if is_selected() else "\n" for line in read_lines(path, file, config.encoding))
        yield from _strip_texts(_parse_records(str(path), lines, config))


def can_seek(path: epath.Path, config: DataConfig) -> bool:
    """Whether `read_file_ranges` can start inside the file. A table's quoted cell may hold line breaks."""
    if path.suffix.lower() == ".gz" or get_format(path) == "table":
        return False
    return get_format(path) == "parquet" or config.encoding.lower().startswith(("utf-8", "utf8"))


def read_file_ranges(path: epath.Path, config: DataConfig, ranges: Ranges, size: int) -> Iterator[str]:
    """Yield the documents that start in `ranges` of bytes. Parquet's rows count as spread over `size`."""
    with open_binary(path) as file:
        if get_format(path) == "parquet":
            yield from _strip_texts(_read_parquet_texts(path, file, config.column, ranges, size))
            return
        for start, end in ranges:
            offset, content = read_line_range(file, max(start, 0), end)
            location = f"{path} from byte {offset:,}"
            yield from _strip_texts(_parse_lines(path, location, io.BytesIO(content), config))


def _strip_texts(texts: Iterable[str | None]) -> Iterator[str]:
    return (stripped for text in texts if text and (stripped := text.strip()))


def _is_index(path: epath.Path, config: DataConfig, file_names: set[str]) -> bool:
    """Whether a table has no text column, and either lists `file_names` or holds no sentences."""
    header, rows, _ = read_text_table(path, config)
    if header:
        return False
    cells = [cell for row in itertools.islice(rows, SAMPLE_ROW_COUNT) for cell in row.cells]
    lists_files = any(cell.rpartition("/")[2] in file_names and not cell.isdigit() for cell in cells)
    return lists_files or all(len(cell.split()) < 3 and cell.isascii() for cell in cells)


def _parse_lines(
    path: epath.Path, location: str, file: IO[bytes], config: DataConfig
) -> Iterator[str | None]:
    lines = read_lines(path, file, config.encoding)
    return _parse_records(location, lines, config) if get_format(path) == "jsonl" else lines


def _parse_records(location: str, lines: Iterable[str], config: DataConfig) -> Iterator[str | None]:
    return (
        _validate_text(record[_find_field(record, config.column, line)], config.column, line)
        for line, record in parse_json_lines(location, lines)
    )


def _read_parquet_texts(
    path: epath.Path, file: IO[bytes], column: str, ranges: Ranges, size: int
) -> Iterator[str | None]:
    """Read only the row groups that `ranges` touch, where the file's rows span 0 to `size`."""
    import pyarrow
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        field, metadata = _find_field(table.schema_arrow.names, column, str(path)), table.metadata
        row_ranges = [[bound * metadata.num_rows // size for bound in bounds] for bounds in ranges]
        group_end = 0
        for group in range(table.num_row_groups):
            offset, group_end = group_end, group_end + metadata.row_group(group).num_rows
            if not (
                overlapping_ranges := [
                    (low, high) for low, high in row_ranges if low < group_end and high > offset
                ]
            ):
                continue
            for batch in table.iter_batches(batch_size=256, row_groups=[group], columns=[field]):
                for low, high in overlapping_ranges:
                    if low < offset + len(batch) and high > offset:
                        values = batch.column(0)[max(low - offset, 0) : high - offset].to_pylist()
                        yield from (_validate_text(value, column, str(path)) for value in values)
                offset += len(batch)
    except pyarrow.ArrowException as error:
        raise UserError(f"cannot read {path} as Parquet: {get_first_line(error)}") from error


def _read_hub_texts(address: str, column: str) -> Iterator[str | None]:
    """Stream `hf://owner/name[/subset][@split]` from several shards at once, in a fixed random order."""
    try:
        datasets = importlib.import_module("datasets")
    except ImportError as error:
        raise UserError("Hub data sets need the hub extra: run pip install '.[hub]' in the clone") from error
    location, _, split = address.removeprefix(HUB).removeprefix("datasets/").partition("@")
    parts = location.split("/", 2)
    try:
        records = datasets.load_dataset(
            "/".join(parts[:2]), *parts[2:], split=split or "train", streaming=True
        )
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read {address}: {get_first_line(error)}") from error
    # Resharding makes a shard of each Parquet row group, and has to open every file to do so.
    if records.num_shards < HUB_RESHARD_LIMIT:
        records = records.reshard()
    for record in records.shuffle(seed=0, max_buffer_input_shards=HUB_OPEN_SHARD_COUNT):
        yield _validate_text(record[_find_field(record, column, address)], column, address)


def _find_field(fields: Iterable[str], column: str, location: str) -> str:
    fields = list(fields)
    matches = (
        [column] if column in fields else [name for name in fields if name.strip().lower() == column.lower()]
    )
    if len(matches) != 1:
        raise UserError(f"{location} has no field {column!r}, only {', '.join(fields)}: set data.column")
    return matches[0]


def _validate_text(value: Any, column: str, location: str) -> str | None:
    if value is None:
        return None
    if not isinstance(value, str):
        raise UserError(f"{location}: the field {column!r} holds {type(value).__name__} values, not text")
    # Scraped JSON can hold half of an escaped emoji, which no tokenizer accepts.
    return value.encode(errors="replace").decode()
