"""privacy.sqlite: what a deployed site must not forget, across runs and restarts.

Each entry is on the disk before the reply that it is about leaves.
"""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from fedsift.core.errors import Refusal, StoreError

FORMAT = 1
_TABLES = f"""
    CREATE TABLE IF NOT EXISTS masks (digest BLOB PRIMARY KEY, answered TEXT);
    CREATE TABLE IF NOT EXISTS runs (id TEXT PRIMARY KEY, cost REAL, spent REAL DEFAULT 0);
    PRAGMA user_version = {FORMAT};
"""


@dataclass(frozen=True)
class SiteLedger:
    path: Path

    def use_masks(self, digest: bytes) -> None:
        if not self._changes("INSERT OR IGNORE INTO masks VALUES (?, NULL)", digest):
            raise Refusal("it has used these masks before.")

    def reveal_masks(self, digest: bytes, answered: list[str]) -> None:
        update = "UPDATE masks SET answered = ? WHERE digest = ? AND coalesce(answered, ?) = ?"
        if not self._changes(update, names := json.dumps(answered), digest, names, names):
            raise Refusal("it has no part in that sum, or was told of other sites' answers.")

    def spend(self, run: str, cost: float, share: float) -> bool:
        """Book a run's cost if it is new, and use a share of it. Say whether that much was left."""
        self._changes("INSERT OR IGNORE INTO runs (id, cost) VALUES (?, ?)", run, cost)
        update = "UPDATE runs SET spent = spent + ? WHERE id = ? AND cost = ? AND spent + ? <= ?"
        return self._changes(update, share, run, cost, share, 1 + 1e-9)

    def booked(self, but: str) -> float:
        """Return the cost of all runs but one."""
        with self._opened() as database:
            query = database.execute("SELECT total(cost) FROM runs WHERE id != ?", [but])
            return float(query.fetchone()[0])

    def _changes(self, statement: str, *values: object) -> bool:
        with self._opened() as database:
            return database.execute(statement, values).rowcount > 0

    @contextmanager
    def _opened(self) -> Iterator[sqlite3.Connection]:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with closing(sqlite3.connect(self.path)) as database, database:
                if not (found := database.execute("PRAGMA user_version").fetchone()[0]):
                    database.executescript(_TABLES)
                elif found != FORMAT:
                    raise StoreError(f"{self.path} has format {found}, which is a later one.")
                yield database
        except (OSError, sqlite3.Error) as error:
            raise StoreError(f"Cannot use {self.path}: {error}.") from None
