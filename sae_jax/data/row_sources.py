"""The passage that each row of a harvested .npy file came from, so that its rows split as text does."""

import json
from collections.abc import Sequence

import numpy as np
from etils import epath
from jaxtyping import Int

from sae_jax.data.passages import Passage
from sae_jax.data.split import TOKEN_DIRECTORY
from sae_jax.runtime import files

type RowSources = dict[Passage, Int[np.ndarray, " rows"]]


def save_row_sources(
    path: epath.Path,
    fingerprint: str,
    passages: Sequence[Passage],
    passage_indices: Int[np.ndarray, " rows"],
) -> None:
    encoded = np.frombuffer(json.dumps(passages, ensure_ascii=False).encode(), np.uint8)
    with files.write_atomically(_get_sources_path(path, fingerprint)) as file:
        np.savez(file, passages=encoded, passage_indices=passage_indices.astype("<i4"))


def load_row_sources(path: epath.Path, fingerprint: str) -> RowSources | None:
    """Return each passage's row indices in the order of the file, or None unless `harvest` wrote it."""
    if not (sources_path := _get_sources_path(path, fingerprint)).exists():
        return None
    with np.load(files.get_local_copy(str(sources_path))) as archive:
        passages = [Passage(*fields) for fields in json.loads(archive["passages"].tobytes())]
        passage_indices = archive["passage_indices"]
    # A passage that the corpus repeats gets the rows of all its copies.
    canonical_index = {passage: index for index, passage in enumerate(passages)}
    canonical_indices = np.array([canonical_index[passage] for passage in passages])[passage_indices]
    order = np.argsort(canonical_indices, kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(canonical_indices[order])) + 1)
    return {passages[canonical_indices[rows[0]]]: rows for rows in sorted(groups, key=lambda rows: rows[0])}


def _get_sources_path(path: epath.Path, fingerprint: str) -> epath.Path:
    """The file contains text, so it is stored with the private token rows, named by `fingerprint`."""
    return path.parent.parent / TOKEN_DIRECTORY / f"sources_{fingerprint}.npz"
