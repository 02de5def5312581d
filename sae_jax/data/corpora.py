"""Parses a data key into weighted corpora: files, directories, Hub data sets or sampled text."""

import dataclasses
import glob
import math
import os
from collections import Counter
from collections.abc import Mapping
from typing import Any

from etils import epath

from sae_jax.data.listing import get_format, list_files, list_files_legacy
from sae_jax.errors import UserError
from sae_jax.runtime import files
from sae_jax.runtime.fingerprints import FULL_HASH_VERSION, fingerprint_file, fingerprint_values

SAMPLED, HUB = "sampled", "hf://"
RECURSIVE_TAG = "recursive:"
"""In format 2, it starts the fingerprint of a directory or pattern that was listed recursively."""


@dataclasses.dataclass(frozen=True)
class Corpus:
    name: str
    """The corpus's name in results.json."""
    address: str
    weight: float | None
    paths: tuple[epath.Path, ...]
    """Empty for a Hub data set and for sampled text."""
    is_recursive: bool = False
    is_directory: bool = False

    @property
    def holds_activations(self) -> bool:
        return any(get_format(path) == "npy" for path in self.paths)

    @property
    def holds_documents(self) -> bool:
        return self.address != SAMPLED and not self.holds_activations

    def compute_fingerprint(self, version: int = files.FORMAT_VERSION) -> str:
        fingerprints = [fingerprint_file(path, version) for path in self.paths] or [self.address]
        if version < FULL_HASH_VERSION:
            return RECURSIVE_TAG * self.is_recursive + "+".join(fingerprints)
        return fingerprints[0] if len(fingerprints) == 1 else fingerprint_values(*fingerprints)


def parse_corpora(key: str, value: str, legacy_listing: bool = False) -> list[Corpus]:
    """Parse `a.jsonl:0.7,b.jsonl:0.3`, and check that the files exist."""
    entries = [value] if os.path.exists(value) else _split_entries(value)
    corpora = [_parse_corpus(key, entry, legacy_listing) for entry in entries]
    corpora = [_exclude_nested(corpus, corpora) for corpus in corpora]
    if not corpora:
        raise UserError(f"{key} names no data")
    if len({corpus.weight is None for corpus in corpora}) > 1:
        raise UserError(f"{key} gives weights to some corpora only: weigh all or none")
    if len({corpus.holds_activations for corpus in corpora}) > 1:
        raise UserError(f"{key} mixes text with .npy activations")
    paths = Counter(path for corpus in corpora for path in corpus.paths or [corpus.address])
    if max(paths.values()) > 1:
        raise UserError(f"{key} names {paths.most_common(1)[0][0]} twice")
    names = Counter(corpus.name for corpus in corpora)
    return [
        dataclasses.replace(corpus, name=corpus.address) if names[corpus.name] > 1 else corpus
        for corpus in corpora
    ]


def has_legacy_listing(key: str, stored_config: Mapping[str, Any]) -> bool:
    """Whether a run's config.json records a directory or pattern at `key`, listed without recursion."""
    if stored_config.get("format_version", 1) >= FULL_HASH_VERSION:
        return False
    fingerprints = [fingerprint for fingerprint, *_ in stored_config["inputs"].get(key, ())]
    if not fingerprints or any(fingerprint.startswith(RECURSIVE_TAG) for fingerprint in fingerprints):
        return False
    value = stored_config["data"][key.removeprefix("data.")] or ""
    paths = (epath.Path(_split_weight(entry)[0]) for entry in _split_entries(value))
    return any(glob.has_magic(path.name) or not get_format(path) or path.is_dir() for path in paths)


def _split_entries(value: str) -> list[str]:
    return [part.strip() for part in value.split(",") if part.strip()]


def _exclude_nested(corpus: Corpus, corpora: list[Corpus]) -> Corpus:
    """With `corpus,corpus/extra`, the files in the subdirectory belong to the second corpus only."""
    if not corpus.is_directory:
        return corpus
    directory = files.resolve_path(corpus.address)
    nested_corpora = [
        other for other in corpora if other.paths and directory in files.resolve_path(other.address).parents
    ]
    excluded = {path for other in nested_corpora for path in other.paths}
    paths = tuple(path for path in corpus.paths if path not in excluded)
    return dataclasses.replace(corpus, paths=paths or corpus.paths)


def _parse_corpus(key: str, entry: str, legacy_listing: bool) -> Corpus:
    address, weight = _split_weight(entry)
    if weight is not None and not 0 < weight < math.inf:
        raise UserError(f"{key} gives {address} the weight {weight}: weights must be above 0")
    if address == SAMPLED or address.startswith(HUB):
        return Corpus(address.removeprefix(HUB), address, weight, ())
    path = files.resolve_path(address)
    is_directory, is_recursive = path.is_dir(), False
    if path.exists() and not is_directory:
        paths = [path]
    elif not (legacy_listing and (paths := list_files_legacy(path))):
        paths, is_recursive = list_files(path), True
    _check_paths(key, path, paths)
    return Corpus(path.name, address, weight, tuple(paths), is_recursive, is_directory)


def _split_weight(entry: str) -> tuple[str, float | None]:
    address, _, weight = entry.rpartition(":")
    try:
        return (address.strip(), float(weight)) if address else (entry, None)
    except ValueError:
        return entry, None


def _check_paths(key: str, path: epath.Path, paths: list[epath.Path]) -> None:
    if not paths:
        raise UserError(f"{key}: no data file at {path}")
    for file in paths:
        if get_format(file) is None:
            raise UserError(
                f"{key}: {file} is not named .txt, .jsonl, .csv, .tsv, .parquet (gzipped or not) or .npy"
            )
        if file.name.lower().endswith(".npy.gz"):
            raise UserError(f"{key}: unzip {file} first, since activations are read memory-mapped")
        if get_format(file) == "npy" and len(paths) > 1:
            raise UserError(f"{key}: name the .npy files in {path} one by one, such as {file}")
        if file.stat().length == 0:
            raise UserError(f"{key}: {file} is empty")
