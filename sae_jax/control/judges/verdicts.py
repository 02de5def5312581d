"""A judge with a write-through cache of its scores."""

import contextlib
import hashlib
import json
import sqlite3
import threading
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
import platformdirs
from etils import epath
from jaxtyping import Float

from sae_jax.errors import UserError
from sae_jax.runtime import files

type Exchange = tuple[str, str]
"""A prompt and its response."""
type ScoreCallback = Callable[[Sequence[int], Sequence[float | None]], None]
MIN_SCORE, MAX_SCORE = 1, 5
CACHE_FILE_NAME = "verdicts.sqlite"


class Judge(Protocol):
    @property
    def identity(self) -> str:
        """A cache key that covers everything that the scores depend on, except the exchange."""
        ...

    def score_exchanges(self, exchanges: Sequence[Exchange], store_scores: ScoreCallback) -> None:
        """Call `store_scores`, from any thread, with indices into `exchanges` and their scores.

        A score of None is missing.
        """
        ...


class CachedJudge:
    """The cache holds hashes and scores, and no text."""

    def __init__(self, judge: Judge, cache_directory: epath.Path | None = None) -> None:
        self.judge, self._lock = judge, threading.Lock()
        self._path = None if cache_directory is None else _prepare_cache_path(cache_directory)
        self._cached_scores: dict[str, float] = {}
        with self._open_database() as database:
            self._cached_scores.update(database.execute("select key, score from verdicts"))

    def get_scores(self, exchanges: Sequence[Exchange]) -> Float[np.ndarray, " exchanges"]:
        """Return each exchange's score, or NaN if it is missing. Missing scores are not cached."""
        keys = [_hash_strings(self.judge.identity, *exchange) for exchange in exchanges]
        # Sort by hash, so that the request order does not reveal the condition to the judge.
        uncached = sorted(
            {
                key: exchange
                for key, exchange in zip(keys, exchanges, strict=True)
                if key not in self._cached_scores
            }.items()
        )

        def store_scores(indices: Sequence[int], scores: Sequence[float | None]) -> None:
            new_scores = {
                uncached[index][0]: score
                for index, score in zip(indices, scores, strict=True)
                if score is not None
            }
            with self._lock, self._open_database() as database, database:
                database.executemany("insert or replace into verdicts values (?, ?)", new_scores.items())
                self._cached_scores.update(new_scores)

        if uncached:
            self.judge.score_exchanges([exchange for _, exchange in uncached], store_scores)
        return np.array([self._cached_scores.get(key, np.nan) for key in keys])

    def _open_database(self) -> contextlib.closing[sqlite3.Connection]:
        database = sqlite3.connect(self._path or ":memory:")
        database.execute("create table if not exists verdicts (key text primary key, score real)")
        return contextlib.closing(database)


def _hash_strings(*parts: str) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


def _prepare_cache_path(cache_directory: epath.Path) -> str:
    """Return the cache file's path. SQLite cannot write to a bucket, so remote runs use a local one."""
    if files.is_remote(cache_directory):
        cache_directory = epath.Path(
            platformdirs.user_cache_path("sae-jax") / _hash_strings(str(cache_directory))
        )
    cache_directory.mkdir(parents=True, exist_ok=True)
    path = str(cache_directory / CACHE_FILE_NAME)
    if (cache_directory / CACHE_FILE_NAME).exists() and not _is_score_cache(path):
        raise UserError(
            f"{cache_directory} already holds {CACHE_FILE_NAME}, which is not this run's: "
            "choose another --out"
        )
    return path


def _is_score_cache(path: str) -> bool:
    """Check the schema, since calibration writes the cache before config.json marks the directory."""
    query = "select m.name, c.name from sqlite_master m, pragma_table_info(m.name) c order by c.cid"
    try:
        with contextlib.closing(sqlite3.connect(path)) as database:
            return database.execute(query).fetchall() in ([], [("verdicts", "key"), ("verdicts", "score")])
    except sqlite3.DatabaseError:
        return False
