"""A disk cache of a frozen encoder's vectors, keyed by the content that they were made from."""

import logging
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager

import numpy as np
from numpy.typing import NDArray

from fedsift.data.paths import cache_folder

FORMAT = 2  # part of the file's name, so that a file of another format is never read
_SCHEMA = "create table if not exists vectors (key blob primary key, vector blob)"

Vector = NDArray[np.float16]

log = logging.getLogger(__name__)


class FeatureCache:
    """One encoder's vectors, in an SQLite file.

    A cache that cannot be read or written gives one warning, and otherwise only costs time.

    Args:
        encoder: A digest of everything that decides the vectors. It names the file.
    """

    def __init__(self, encoder: str) -> None:
        self._path = cache_folder() / "features" / f"v{FORMAT}-{encoder}.sqlite"
        self._has_warned = False

    def get(self, keys: Sequence[bytes]) -> dict[bytes, Vector]:
        """Return the vectors of those keys that are in the cache."""
        placeholders = ",".join("?" for _ in keys)
        query = f"select key, vector from vectors where key in ({placeholders})"
        vectors = {}
        with self._transaction() as database:
            for key, content in database.execute(query, keys):
                vectors[key] = np.frombuffer(content, "<f2")
        return vectors

    def put(self, vectors: dict[bytes, Vector]) -> None:
        """Store vectors. A key that is in the cache already keeps its vector."""
        rows = [(key, vector.astype("<f2").tobytes()) for key, vector in vectors.items()]
        with self._transaction() as database:
            database.executemany("insert or ignore into vectors values (?, ?)", rows)

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        database = self._connect()
        try:
            with closing(database), database:
                yield database
        except sqlite3.Error as error:
            self._warn_once(error)

    def _connect(self) -> sqlite3.Connection:
        """Open the file, or if that fails, an empty database in memory."""
        try:
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            database = sqlite3.connect(self._path, timeout=60)
            database.execute(_SCHEMA)
        except (OSError, sqlite3.Error) as error:
            self._warn_once(error)
            database = sqlite3.connect(":memory:")
            database.execute(_SCHEMA)
        return database

    def _warn_once(self, error: Exception) -> None:
        if not self._has_warned:
            log.warning("Features are not cached, as %s cannot be used: %s", self._path, error)
        self._has_warned = True
