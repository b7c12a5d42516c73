"""Frozen features on disk, by the content that they were made from."""

import logging
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress

import numpy as np
from numpy.typing import NDArray

from fedsift.data.paths import cache_folder

FORMAT = 2  # part of the file's name. Format 1 may hold wrong vectors, so its files are removed

Vector = NDArray[np.float16]

log = logging.getLogger(__name__)


class FeatureCache:
    """One encoder's vectors. A cache that cannot be read or written only costs time."""

    def __init__(self, encoder: str) -> None:
        self._path = cache_folder() / "features" / f"v{FORMAT}-{encoder}.sqlite"
        self._warned = False
        with suppress(OSError):
            for outdated in self._path.parent.glob("v1-*.sqlite"):
                outdated.unlink()

    def get(self, keys: Sequence[bytes]) -> dict[bytes, Vector]:
        found = {}
        with self._open() as database:
            query = f"select key, vector from vectors where key in ({','.join('?' * len(keys))})"
            for key, raw in database.execute(query, keys):
                found[key] = np.frombuffer(raw, "<f2")
        return found

    def put(self, vectors: dict[bytes, Vector]) -> None:
        with self._open() as database:
            rows = [(key, vector.astype("<f2").tobytes()) for key, vector in vectors.items()]
            database.executemany("insert or ignore into vectors values (?, ?)", rows)

    @contextmanager
    def _open(self) -> Iterator[sqlite3.Connection]:
        schema = "create table if not exists vectors (key blob primary key, vector blob)"
        try:
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            database = sqlite3.connect(self._path, timeout=60)
            database.execute(schema)
        except (OSError, sqlite3.Error) as error:
            self._warn(error)
            (database := sqlite3.connect(":memory:")).execute(schema)
        try:
            with closing(database), database:
                yield database
        except sqlite3.Error as error:
            self._warn(error)

    def _warn(self, error: Exception) -> None:
        if not self._warned:
            log.warning("Features are not cached, as %s cannot be used: %s", self._path, error)
        self._warned = True
