"""privacy.sqlite: what a deployed site must not forget, across runs and restarts.

Each entry is on the disk before the reply that it is about leaves.
"""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from fedsift.core.errors import Refusal, StoreError, some
from fedsift.store.files import PRIVATE_FILE

FORMAT = 2  # the first lacks the table of questions
_TABLES = f"""
    CREATE TABLE IF NOT EXISTS masks (digest BLOB PRIMARY KEY, answered TEXT);
    CREATE TABLE IF NOT EXISTS questions (masks BLOB PRIMARY KEY, digest BLOB);
    CREATE INDEX IF NOT EXISTS questions_by_digest ON questions (digest);
    CREATE TABLE IF NOT EXISTS runs (id TEXT PRIMARY KEY, cost REAL, spent REAL DEFAULT 0);
    PRAGMA user_version = {FORMAT};
"""
# The sites of any opened total that had the same question as the sum under these masks.
_EARLIER_SITES = """
    SELECT masks.answered FROM questions AS ours
    JOIN questions AS theirs ON theirs.digest = ours.digest
    JOIN masks ON masks.digest = theirs.masks
    WHERE ours.masks = ? AND masks.answered IS NOT NULL AND masks.answered != ?
"""


@dataclass(frozen=True)
class SiteLedger:
    path: Path

    def use_masks(self, digest: bytes) -> None:
        if not self._changes("INSERT OR IGNORE INTO masks VALUES (?, NULL)", digest):
            raise Refusal("it has used these masks before.")

    def note_question(self, digest: bytes, question: bytes, sites: list[str]) -> list[str]:
        """Record what a masked sum asks. Return the sites among which that may be answered.

        Args:
            digest: That of the sum's masks.
            question: A digest of what it asks.
            sites: Those that the sum is to be over, sorted. They are returned, unless a total of
                the same question has been opened over others.
        """
        with self._opened() as database:
            database.execute("INSERT OR IGNORE INTO questions VALUES (?, ?)", [digest, question])
            earlier = database.execute(_EARLIER_SITES, [digest, json.dumps(sites)]).fetchone()
        return json.loads(earlier[0]) if earlier else sites

    def reveal_masks(self, digest: bytes, answered: list[str]) -> None:
        """Record over which sites a total is opened, or refuse if it has been over others."""
        names = json.dumps(answered)
        with self._opened() as database:
            update = "UPDATE masks SET answered = ? WHERE digest = ? AND coalesce(answered, ?) = ?"
            if not database.execute(update, [names, digest, names, names]).rowcount:
                raise Refusal("it has no part in that sum, or was told of other sites' answers.")
            if earlier := database.execute(_EARLIER_SITES, [digest, names]).fetchone():
                sites = some(json.loads(earlier[0]))  # and the update is rolled back
                raise Refusal(f"it has answered this before, and does so only among {sites}.")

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
            self.path.touch(PRIVATE_FILE)
            with closing(sqlite3.connect(self.path)) as database, database:
                found = database.execute("PRAGMA user_version").fetchone()[0]
                if found > FORMAT:
                    raise StoreError(f"{self.path} has format {found}, which is a later one.")
                if found < FORMAT:
                    database.executescript(_TABLES)
                yield database
        except (OSError, sqlite3.Error) as error:
            raise StoreError(f"Cannot use {self.path}: {error}.") from None
