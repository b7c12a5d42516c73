"""Which of a table's rows belong together, and a split that keeps those on one side."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from fedsift.config.schema import Config
from fedsift.core.evidence import Labels
from fedsift.core.site import Groups
from fedsift.data.arrays import Split
from fedsift.data.cells import Mask, names
from fedsift.data.columns.leakage import is_called_identifier
from fedsift.data.dataset import TableSource
from fedsift.data.identity import Hashes, Names, row_hashes
from fedsift.data.pipeline import splits
from fedsift.data.tables import Indices, Table

_AGREEING = 0.95  # of a site's sets of equal rows, for them to be copies and not several answers


@dataclass(frozen=True)
class TableSplitter:
    cells: TableSource
    ids: Names
    sites: Names | None
    config: Config

    def groups(self, labels: Labels, notes: list[str]) -> Groups | None:
        """Return those of ``data.group``, or else each row with its copies, if any has one."""
        if self._named is not None:
            return Groups(pd.factorize(self._named)[0], copies=False)[:]
        if self.config.data.copies == "each" or self.config.privacy.per_row:
            return None
        groups = Groups(_first_copies(self._hashes, labels, self.sites), copies=True)
        if count := int((~groups.leading).sum()):
            notes.append(
                f"{count:,} rows repeat another, label and all. They count once in the audit, and "
                "stay together, so that no test row repeats a training row. data.copies=each "
                "undoes that."
            )
        return groups if count else None

    def split(self, strata: Labels, groups: Groups | None, dropped: Mask) -> Split:
        config, sites = self.config, self.sites
        if self._named is not None:
            split = splits.split_by_group(self._named, config, sites)
        elif config.privacy.per_row:
            split = splits.split_by_content(self.cells.table, config, sites)
        else:
            firsts = groups.firsts if groups else np.arange(len(strata))
            leaders, places = np.unique(firsts, return_inverse=True)
            own = splits.everything(len(leaders)) if config.data.test else None
            their_sites = None if sites is None else sites[leaders]
            drawn = splits.split_rows(strata[leaders], config, own, their_sites)
            split = Split(*(np.flatnonzero(np.isin(places, s)) for s in (drawn.train, drawn.test)))
        split = Split(split.train[~dropped[split.train]], split.test[~dropped[split.test]])
        if sites is None or config.privacy.per_row:
            return split
        return splits.with_every_site(split, sites)

    def note_repeated(self, test: Table, trained: Indices, notes: list[str]) -> None:
        if not (self._content and set(self._content) <= set(test.columns)):
            return
        if count := int(np.isin(row_hashes(test, self._content), self._hashes[trained]).sum()):
            notes.append(
                f"{count:,} of {len(test):,} test rows repeat a training row. If they are the same "
                "cases, the accuracy is too high; data.group keeps a case on one side."
            )

    @cached_property
    def _named(self) -> Names | None:
        """The cells of ``data.group``. A row without one is a group of its own."""
        if not (column := self.cells.roles.get("data.group")):
            return None
        groups = names(self.cells.table.cells(column)).to_numpy(object)
        return np.asarray(np.where(groups == "", "\n" + self.ids, groups))

    @cached_property
    def _content(self) -> list[str]:
        """The columns, but for those that number the rows, as a copy gets a new number."""
        columns, frame = self.cells.columns, self.cells.table.frame
        numbering = [
            c for c in columns if is_called_identifier(c) and frame[c].astype(str).is_unique
        ]
        return [column for column in columns if column not in numbering] or columns

    @cached_property
    def _hashes(self) -> Hashes:
        return row_hashes(self.cells.table, self._content)


def _first_copies(hashes: Hashes, labels: Labels, sites: Names | None) -> Indices:
    """Return, for each row, the place of the first row of which it is a copy, or its own.

    Equal rows may also be several people's answers on one item, or different cases in a table of
    few categories. But those disagree at times, or are many.
    """
    rows = pd.DataFrame({"hash": hashes, "label": labels, "place": np.arange(len(labels))})
    rows["site"] = 0 if sites is None else pd.factorize(sites)[0]
    equal = rows.groupby(["site", "hash"])
    sizes, firsts = equal["place"].transform("size"), equal["place"].transform("first")
    agree = equal["label"].transform("nunique") == 1
    agreeing = agree.astype(float).where((sizes > 1) & (firsts == rows["place"]))
    usually = agreeing.groupby(rows["site"]).transform("mean") >= _AGREEING
    return np.asarray(firsts.where(agree & usually & (sizes <= Groups.MAX_COPIES), rows["place"]))
