"""privacy.sqlite: what a deployed site must not forget, across runs and restarts.

It records the masks that the site has used, the sites over which each masked sum was revealed, and
the privacy budget that each run has spent. An entry is on the disk before the reply that it is
about leaves the site.
"""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from fedsift.core.errors import Refusal, StoreError, some
from fedsift.store.files import PRIVATE_FILE

FORMAT = 2  # format 1 lacks the table of questions, so creating the tables also migrates it
_WHOLE_BUDGET = 1 + 1e-9  # the sum of a run's shares, with room for rounding
_TABLES = f"""
    CREATE TABLE IF NOT EXISTS masks (digest BLOB PRIMARY KEY, answered TEXT);
    CREATE TABLE IF NOT EXISTS questions (masks BLOB PRIMARY KEY, digest BLOB);
    CREATE INDEX IF NOT EXISTS questions_by_digest ON questions (digest);
    CREATE TABLE IF NOT EXISTS runs (id TEXT PRIMARY KEY, cost REAL, spent REAL DEFAULT 0);
    PRAGMA user_version = {FORMAT};
"""
# Given the masks and the sites of a sum, find the sites of any revealed sum that asked the same
# question of other sites. The difference of two such totals would expose single sites.
_EARLIER_SITES = """
    SELECT masks.answered FROM questions AS ours
    JOIN questions AS theirs ON theirs.digest = ours.digest
    JOIN masks ON masks.digest = theirs.masks
    WHERE ours.masks = ? AND masks.answered IS NOT NULL AND masks.answered != ?
"""


@dataclass(frozen=True)
class SiteLedger:
    """A deployed site's privacy.sqlite. Its methods raise `StoreError` if it cannot be used."""

    path: Path

    def use_masks(self, digest: bytes) -> None:
        """Record the use of the masks with this digest. A second use raises `Refusal`."""
        if not self._write("INSERT OR IGNORE INTO masks VALUES (?, NULL)", digest):
            raise Refusal("it has used these masks before.")

    def note_question(self, digest: bytes, question: bytes, sites: list[str]) -> list[str]:
        """Record what a masked sum asks, and return the sites among which it may be answered.

        Args:
            digest: The digest of the sum's masks.
            question: A digest of what the sum asks.
            sites: The sites that the sum is to be over, sorted.

        Returns:
            ``sites``, unless a total for the same question has been revealed over other sites.
            In that case, those sites.
        """
        with self._transaction() as database:
            database.execute("INSERT OR IGNORE INTO questions VALUES (?, ?)", [digest, question])
            earlier = database.execute(_EARLIER_SITES, [digest, json.dumps(sites)]).fetchone()
        return json.loads(earlier[0]) if earlier else sites

    def reveal_masks(self, digest: bytes, answered: list[str]) -> None:
        """Record the sites over which a masked total is revealed.

        Raises:
            Refusal: This site had no part in the sum, or the sum or its question has been revealed
                over other sites.
        """
        names = json.dumps(answered)
        with self._transaction() as database:
            update = "UPDATE masks SET answered = ? WHERE digest = ? AND coalesce(answered, ?) = ?"
            if not database.execute(update, [names, digest, names, names]).rowcount:
                raise Refusal("it has no part in that sum, or was told of other sites' answers.")
            earlier = database.execute(_EARLIER_SITES, [digest, names]).fetchone()
            if earlier:  # raising rolls the update back
                sites = some(json.loads(earlier[0]))
                raise Refusal(f"it has answered this before, and does so only among {sites}.")

    def spend(self, run: str, cost: float, share: float) -> bool:
        """Spend a share of a run's privacy budget, and say whether that much was left.

        Args:
            run: The run's id.
            cost: The run's whole privacy cost. It is booked at the first call, and cannot change.
            share: The share of that cost to spend. A run's shares may add up to 1.
        """
        self._write("INSERT OR IGNORE INTO runs (id, cost) VALUES (?, ?)", run, cost)
        update = "UPDATE runs SET spent = spent + ? WHERE id = ? AND cost = ? AND spent + ? <= ?"
        return self._write(update, share, run, cost, share, _WHOLE_BUDGET)

    def booked(self, but: str) -> float:
        """Return the total privacy cost of all runs except the one whose id is ``but``."""
        with self._transaction() as database:
            query = database.execute("SELECT total(cost) FROM runs WHERE id != ?", [but])
            return float(query.fetchone()[0])

    def _write(self, statement: str, *values: object) -> bool:
        """Execute one statement, and say whether it changed any row."""
        with self._transaction() as database:
            return database.execute(statement, values).rowcount > 0

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.touch(PRIVATE_FILE)
            with closing(sqlite3.connect(self.path)) as database, database:
                stored_format = database.execute("PRAGMA user_version").fetchone()[0]
                if stored_format > FORMAT:
                    raise StoreError(
                        f"{self.path} has format {stored_format}, which is a later one."
                    )
                if stored_format < FORMAT:
                    database.executescript(_TABLES)
                yield database
        except (OSError, sqlite3.Error) as error:
            raise StoreError(f"Cannot use {self.path}: {error}.") from None
