"""Files that may be local or in a bucket."""

import atexit
import contextlib
import functools
import importlib.util
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import fsspec.config
import numpy as np
from etils import epath

from sae_jax.errors import UserError, get_first_line

FORMAT_VERSION = 4
"""Version of all stored formats: SAEs, run directories with their checkpoints, and harvests."""


def is_remote(path: epath.PathLike) -> bool:
    return "://" in os.fspath(path)


def resolve_path(name: epath.PathLike) -> epath.Path:
    """Resolve a local path or gs:// address to an absolute path."""
    name = os.fspath(name)
    if not is_remote(name):
        return epath.Path(os.path.abspath(os.path.expanduser(name)))
    if not name.startswith("gs://"):
        raise UserError(f"{name.partition('://')[0]}:// addresses are not read: give a local path or gs://")
    if importlib.util.find_spec("gcsfs") is None:
        raise UserError("gs:// paths need the gcs extra: run pip install '.[gcs]' in the clone")
    # gcsfs would otherwise cache a directory's listing, and miss what other hosts and Orbax write.
    fsspec.config.conf.setdefault("gcs", {})["use_listings_cache"] = False
    return epath.Path(name)


@contextlib.contextmanager
def write_atomically(path: epath.Path) -> Iterator[IO[bytes]]:
    """Yield a seekable temporary file, which replaces `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = (
        create_scratch_directory() if is_remote(path) else path.parent
    ) / f".{path.name}.partial"
    try:
        with open(temporary_path, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if is_remote(path):
            temporary_path.copy(path, overwrite=True)
        else:
            temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_bytes(path: epath.Path, content: bytes) -> None:
    with write_atomically(path) as file:
        file.write(content)


def copy_file(source: epath.PathLike, path: epath.Path) -> None:
    with epath.Path(source).open("rb") as original, write_atomically(path) as file:
        shutil.copyfileobj(original, file)


def write_json(path: epath.Path, value: Any) -> None:
    write_bytes(path, json.dumps(value, indent=1, allow_nan=False, ensure_ascii=False).encode() + b"\n")


def write_json_lines(path: epath.Path, records: Iterable[Any], encoding: str = "utf-8") -> None:
    lines = (f"{json.dumps(record, allow_nan=False, ensure_ascii=False)}\n" for record in records)
    write_bytes(path, "".join(lines).encode(encoding))


def read_json(path: epath.Path) -> Any:
    try:
        value = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {get_first_line(error)}") from error
    version = value.get("format_version") if isinstance(value, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise UserError(f"{path} was written by a later sae-jax: upgrade to read it")
    return value


def read_array(name: epath.PathLike) -> np.ndarray:
    """Read a whole .npy file into memory as float32."""
    try:
        with resolve_path(name).open("rb") as file:
            return np.lib.format.read_array(file).astype(np.float32)
    except ValueError as error:
        raise UserError(f"{name} is not a .npy file of numbers") from error


@functools.cache
def get_scratch_root() -> Path:
    directory = tempfile.mkdtemp(prefix="sae-jax-")
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    return Path(directory)


def create_scratch_directory() -> epath.Path:
    """Create a local temporary directory, which is removed at process exit."""
    return epath.Path(tempfile.mkdtemp(dir=get_scratch_root()))


@functools.cache
def get_local_copy(path: str) -> str:
    """Return a local path that can be memory-mapped, downloading `path` if it is remote."""
    if not is_remote(path):
        return path
    local_path = create_scratch_directory() / "copy"
    copy_file(path, local_path)
    return str(local_path)
