"""The rows that one process has read, with any true labels. Methods cannot import this."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict

from fedsift.core.decisions import Decisions
from fedsift.core.evidence import NO_LABEL, Evidence, Labels
from fedsift.core.site import Groups
from fedsift.data.cells import Mask, Values
from fedsift.data.columns.encoders import Encoder
from fedsift.data.graph import Adjacency
from fedsift.data.sheet import Sheet
from fedsift.data.site_data import Features, SiteData
from fedsift.data.tables import Indices, Table


class DataSchema(BaseModel):
    """How all sites have agreed to read their rows."""

    model_config = ConfigDict(frozen=True)

    layout: list[str] = []
    unused: list[str] = []  # the label's column, and those of the truth, site, id and group
    classes: list[str] = []
    encoder: Encoder | None = None


@dataclass(frozen=True)
class DatasetGraph:
    """Every node goes to a site. A test node does so without its label."""

    edges: Adjacency
    stopping: NDArray[np.bool_]
    test_labels: Labels  # ``NO_LABEL`` for every other node


@dataclass(frozen=True)
class TableSource:
    """The user's own rows, from which a dataset's features are made once it has sites."""

    table: Table
    test: Table
    columns: list[str]  # those that may be features
    keep: list[str]
    roles: dict[str, str]  # by key, the column
    image: str | None
    shapes: Values | None  # of each row's image
    labels: pd.Series
    marks: Counter[str]  # the spellings that were taken for no label
    protected: Mask  # the labels that the audit must not overwrite in corrected.csv
    vectors: dict[str, int]  # the columns that hold vectors, and their lengths

    @property
    def site_in_id(self) -> bool:
        """Whether it takes a row's site to tell it from others with its id."""
        return {"data.id", "data.site"} <= self.roles.keys()

    def sheet(self, rows: Indices) -> Sheet:
        """Return these rows as they came."""
        table, labels = self.table.take(rows), self.labels.take(rows)
        return Sheet.of(table, self.roles["data.label"], self.image, labels, self.protected[rows])

    def take(self, rows: Indices) -> Self:
        """Return the source with only these rows."""
        return replace(
            self,
            table=self.table.take(rows),
            shapes=None if self.shapes is None else self.shapes[rows],
            labels=self.labels.take(rows),
            protected=self.protected[rows],
        )


@dataclass(frozen=True)
class Dataset:
    """The sites' rows before they are shared among sites, and the test rows.

    A true or test label of ``len(classes)`` or more is a class that no training row is given.
    """

    classes: list[str]
    features: Features
    evidence: Evidence
    strata: Labels  # see `ArrayData.strata`
    truth: Labels | None
    rows: Indices
    trained: int  # this many first rows train; the rest are only audited
    test_features: Features
    test_labels: Labels
    source_rows: int  # how many were read
    files: NDArray[np.object_] | None = None
    sites: NDArray[np.object_] | None = None
    decisions: Decisions | None = None  # ``evidence`` has them already
    ids: NDArray[np.object_] | None = None
    groups: Groups | None = None
    cells: TableSource | None = None
    graph: DatasetGraph | None = None
    settings: dict[str, Any] = field(default_factory=dict)  # the keys that the file decided

    def site(self, name: str, own: Indices) -> SiteData:
        """Return a copy of these rows, without their true labels."""
        by_row = ("features", "evidence", "rows", "files", "decisions", "ids", "groups")
        parts = {key: getattr(self, key) for key in by_row}
        return SiteData(
            name,
            **{key: part[own] for key, part in parts.items() if part is not None},
            held=int((own >= self.trained).sum()),
            sheet=self.cells.sheet(own) if self.cells else None,
            site_in_id=bool(self.cells and self.cells.site_in_id),
        )


def scorable_rows(labels: Labels, notes: list[str]) -> Indices:
    if unscored := int((labels == NO_LABEL).sum()):
        notes.append(f"{unscored:,} test rows have no single label and are not scored.")
    return np.flatnonzero(labels != NO_LABEL)
