"""The data files that a directory or a glob pattern stands for, locally or in a bucket."""

import fnmatch
import glob
import os
import re
from collections.abc import Iterator, Sequence

from etils import epath

from sae_jax.errors import UserError

FORMATS = {
    ".txt": "txt",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".csv": "table",
    ".tsv": "table",
    ".parquet": "parquet",
    ".npy": "npy",
}
_DOCUMENTATION = re.compile(
    r"((?i:read_?me([-_.]\w+)?|licen[cs]e)|COPYING|NOTICE|CHANGELOG|CITATION)\.(?i:txt)|dataset_infos?\.json"
)
_UNSUPPORTED_COMPRESSION = (".bz2", ".lz4", ".xz", ".zip", ".zst")


def get_format(path: epath.Path) -> str | None:
    return FORMATS.get(os.path.splitext(path.name.lower().removesuffix(".gz"))[1])


def list_files(path: epath.Path) -> list[epath.Path]:
    """Expand a directory recursively, or a pattern. A name that exists is never taken for a pattern."""
    if path.is_dir():
        return _list_directory(path)
    root = next((parent for parent in (path, *path.parents) if parent.exists()), None)
    if root is None:
        return []
    matches = set(_match_parts(root, path.parts[len(root.parts) :]))
    return sorted(
        {file for match in matches for file in (_list_directory(match) if match.is_dir() else [match])}
    )


def list_files_legacy(path: epath.Path) -> list[epath.Path]:
    """Expand as releases without recursive listing did, so that their runs resume on the same files."""
    if not path.is_dir():
        is_pattern = glob.has_magic(path.name) and "**" not in str(path)
        return sorted(path.parent.glob(path.name)) if is_pattern else []
    paths = [child for child in _list_visible(path) if get_format(child)]
    return [child for child in paths if get_format(child) != "table"] or paths


def _list_directory(directory: epath.Path) -> list[epath.Path]:
    candidates = {path for _, paths in _walk(directory, set()) for path in paths}
    for path in sorted(candidates):
        extracted = path.with_suffix("")
        if (
            path.suffix.lower() in _UNSUPPORTED_COMPRESSION
            and get_format(extracted)
            and extracted not in candidates
        ):
            raise UserError(f"{path} is compressed as {path.suffix}: decompress it, or use gzip")
    paths = [
        path
        for path in sorted(candidates)
        if get_format(path) and not _DOCUMENTATION.fullmatch(path.name) and path.stat().length
    ]
    # Arrays in a subdirectory of a text corpus were derived from it.
    return [path for path in paths if get_format(path) != "npy" or path.parent == directory] or paths


def _match_parts(directory: epath.Path, parts: Sequence[str]) -> Iterator[epath.Path]:
    """Match one path component at a time, since `epath` has no `**` and globs the parents' names too."""
    if not parts or parts == ("**",):
        yield directory
    elif not directory.is_dir():
        return
    elif parts[0] == "**":
        for subdirectory, _ in _walk(directory, set()):
            yield from _match_parts(subdirectory, parts[1:])
    elif (directory / parts[0]).exists():
        yield from _match_parts(directory / parts[0], parts[1:])
    else:
        for child in directory.iterdir():
            is_hidden = child.name.startswith(".") and not parts[0].startswith(".")
            if fnmatch.fnmatchcase(child.name, parts[0]) and not is_hidden:
                yield from _match_parts(child, parts[1:])


def _walk(directory: epath.Path, visited: set[str]) -> Iterator[tuple[epath.Path, list[epath.Path]]]:
    """Yield each directory with its files. Symbolic links are followed, to each directory once."""
    visited.add(os.path.realpath(directory))
    is_directory = {child: child.is_dir() for child in _list_visible(directory)}
    yield directory, [child for child in is_directory if not is_directory[child]]
    for child in filter(is_directory.get, is_directory):
        if os.path.realpath(child) not in visited and not _is_run_or_model(child):
            yield from _walk(child, visited)


def _list_visible(directory: epath.Path) -> list[epath.Path]:
    return sorted(child for child in directory.iterdir() if not child.name.startswith("."))


def _is_run_or_model(directory: epath.Path) -> bool:
    """A run's output inside its corpus must not become data when the run resumes."""
    config = directory / "config.json"
    if config.exists():
        return re.search(rb'"(format_version|model_type)":', config.read_bytes()) is not None
    return (directory / "token_rows").exists()
