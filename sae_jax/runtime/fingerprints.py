"""Content hashes that tie a stored result to its inputs."""

import contextlib
import functools
import hashlib
import json
import os
from collections.abc import Iterable
from typing import Any

import numpy as np
import platformdirs
import xxhash
from etils import epath
from jaxtyping import ArrayLike

from sae_jax.runtime import files

FULL_HASH_VERSION = 3
"""The first format version whose fingerprints cover every byte of an input."""
MIN_CACHED_SIZE = 2**28
"""In bytes. A smaller file is hashed faster than a model loads."""


def fingerprint_values(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()[:16]


def fingerprint_arrays(arrays: Iterable[ArrayLike]) -> str:
    return fingerprint_values(*(xxhash.xxh3_128_hexdigest(np.asarray(array).tobytes()) for array in arrays))


def fingerprint_file(name: epath.PathLike, version: int = files.FORMAT_VERSION) -> str:
    """Return the file's fingerprint as format `version` defines it."""
    path = files.resolve_path(name)
    if version < FULL_HASH_VERSION:
        return _hash_sample(path)
    status = path.stat()
    if status.length < MIN_CACHED_SIZE:
        return _hash_content(path)
    # Unlike the modification time, the change time cannot be set back.
    change_time = status.mtime if files.is_remote(path) else os.stat(path).st_ctime_ns
    return _hash_large_file(path, status.length, change_time)


@functools.cache
def _hash_large_file(path: epath.Path, size: int, change_time: int) -> str:
    directory = epath.Path(platformdirs.user_cache_path("sae-jax")) / "fingerprints"
    cache_path = directory / fingerprint_values(path, size, change_time)
    if os.access(cache_path, os.R_OK):
        return cache_path.read_text()
    fingerprint = _hash_content(path)
    # A read-only home directory only costs the next process another pass over the file.
    with contextlib.suppress(OSError):
        files.write_bytes(cache_path, fingerprint.encode())
    return fingerprint


def _hash_content(path: epath.Path) -> str:
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while chunk := file.read(2**22):
            digest.update(chunk)
    return digest.hexdigest()


def _hash_sample(path: epath.Path) -> str:
    """Formats 1 and 2 hash the size and 16 MiB spread through the file."""
    size, chunk_size = path.stat().length, 2**20
    digest = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        for start in sorted({max(size - chunk_size, 0) * index // 15 for index in range(16)}):
            file.seek(start)
            digest.update(file.read(chunk_size))
    return digest.hexdigest()[:16]
