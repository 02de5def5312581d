"""Resolves an address to SAE directories: on disk, in a bucket, on the Hub, or in SAELens's registry."""

import collections
import dataclasses
import fnmatch
import functools
import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import huggingface_hub
from etils import epath

from sae_jax.errors import UserError, get_first_line
from sae_jax.runtime import files
from sae_jax.runtime.fingerprints import fingerprint_file
from sae_jax.sae.formats import registry

HUB = "hf://"
MAX_SEARCH_DEPTH = 4


@dataclasses.dataclass(frozen=True)
class SaeDirectory:
    address: str
    names: frozenset[str]
    fetch: Callable[[str], epath.Path]
    fingerprint: Callable[[str, int], str]
    """Returns a file's fingerprint, given its name and a format version."""
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """Settings from SAELens's registry that the SAE's files lack."""

    @property
    def parts(self) -> list[str]:
        return self.address.split("/")

    def find_first_name(self, names: tuple[str, ...]) -> str:
        return next(name for name in names if name in self.names)

    def read_json(self, name: str) -> dict[str, Any]:
        if name not in self.names:
            raise UserError(f"{self.address} has an SAE's weights, but no {name}")
        if not isinstance(value := files.read_json(self.fetch(name)), dict):
            raise UserError(f"{self.address}/{name} is not a JSON object")
        return value

    def search_path(self, pattern: str, levels: int = 4) -> re.Match[str] | None:
        """Return the match of `pattern` in the last `levels` path components, searching from the end."""
        return next(filter(None, (re.search(pattern, part) for part in self.parts[::-1][:levels])), None)

    def make_unsupported_error(self, setting: str) -> UserError:
        return UserError(f"{self.address}: {setting} is not supported")


def list_directories(address: str, markers: set[str]) -> list[SaeDirectory]:
    """Return the shallowest directories with a file in `markers`. `address` may be comma-separated."""
    if "," in address and not os.path.exists(address):
        return [
            directory
            for part in address.split(",")
            for directory in _require_directories(part.strip(), markers)
        ]
    if address.startswith(HUB):
        return _list_hub_directories(address, markers)
    if not os.path.exists(address) and re.fullmatch(r"[\w.-]{2,}:[^/].*", address):
        return _require_directories(HUB + registry.get_location(*address.split(":", 1)), markers)
    root = files.resolve_path(address)
    level = [root / "saes" if (root / "saes").is_dir() else root]
    for _ in range(MAX_SEARCH_DEPTH + 1):
        children_by_path = {path: sorted(path.iterdir()) for path in level if path.is_dir()}
        if directories := [
            _make_local_directory(path, children)
            for path, children in children_by_path.items()
            if markers & {child.name for child in children}
        ]:
            return directories
        level = [
            child
            for children in children_by_path.values()
            for child in children
            if not child.name.startswith(".")
        ]
    return []


def _require_directories(address: str, markers: set[str]) -> list[SaeDirectory]:
    if not (directories := list_directories(address, markers)):
        raise UserError(f"no SAE in a supported format at {address}")
    return directories


def _make_local_directory(path: epath.Path, children: list[epath.Path]) -> SaeDirectory:
    names = frozenset(child.name for child in children)
    return SaeDirectory(
        str(path), names, path.joinpath, lambda name, version: fingerprint_file(path / name, version)
    )


def _list_hub_directories(address: str, markers: set[str]) -> list[SaeDirectory]:
    """Only the listing is read here. A file is downloaded when it is first needed."""
    owner, name, *path_parts = [*address.removeprefix(HUB).strip("/").split("/"), ""]
    (name, _, revision), patterns = name.partition("@"), [part for part in path_parts if part]
    repository, blobs_by_directory = f"{owner}/{name}", collections.defaultdict[str, dict[str, str]](dict)
    for path, blob in _list_repository(repository, revision or None):
        subdirectory, _, file = path.rpartition("/")
        parts = subdirectory.split("/")
        if len(parts) >= len(patterns) and all(map(fnmatch.fnmatchcase, parts, patterns, strict=False)):
            blobs_by_directory[subdirectory][file] = blob

    def get_blob_id(subdirectory: str, file: str, _version: int) -> str:
        return blobs_by_directory[subdirectory][file]

    def fetch(subdirectory: str, file: str) -> epath.Path:
        path = huggingface_hub.hf_hub_download(
            repository, file, subfolder=subdirectory, revision=revision or None
        )
        return epath.Path(path)

    return [
        SaeDirectory(
            f"{HUB}{repository}/{subdirectory}".rstrip("/"),
            frozenset(blobs),
            functools.partial(fetch, subdirectory),
            functools.partial(get_blob_id, subdirectory),
            registry.get_settings(repository, subdirectory),
        )
        for subdirectory, blobs in sorted(blobs_by_directory.items())
        if markers & blobs.keys()
    ]


@functools.cache
def _list_repository(repository: str, revision: str | None) -> list[tuple[str, str]]:
    def iterate_files() -> Iterator[tuple[str, str]]:
        for entry in huggingface_hub.list_repo_tree(repository, recursive=True, revision=revision):
            if isinstance(entry, huggingface_hub.hf_api.RepoFile):
                yield entry.path, entry.blob_id[:16]

    try:
        return list(iterate_files())
    except (
        Exception
    ) as error:  # The Hub's client passes on its transport's errors, which share no base with its own.
        raise UserError(f"cannot list {HUB}{repository}: {get_first_line(error)}") from error
