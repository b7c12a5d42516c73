"""The values that the steps of `fedsift.data.pipeline` hand to each other.

They may hold true labels, so no method can import this module.
"""

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from pydantic import BaseModel, ConfigDict

from fedsift.core.decisions import Decisions
from fedsift.core.evidence import NO_LABEL, Evidence, Labels, single_labels
from fedsift.core.site import Groups
from fedsift.data.array_types import Features, Indices, Mask, Names, Values
from fedsift.data.columns.encoders import Encoder
from fedsift.data.graph import Adjacency
from fedsift.data.sheet import Sheet
from fedsift.data.site_data import SiteData
from fedsift.data.tables import Table


class DataSchema(BaseModel):
    """How all sites have agreed to read their rows. The fields are settled in this order."""

    model_config = ConfigDict(frozen=True)

    layout: list[str] = []
    unused: list[str] = []  # the label's column, and those of the truth, site, id and group
    classes: list[str] = []
    encoder: Encoder | None = None


@dataclass(frozen=True)
class Split:
    """The places of the rows that train, that are scored, and that decide when to stop."""

    train: Indices
    test: Indices
    stopping: Indices = field(default_factory=lambda: np.zeros(0, np.int64))


@dataclass(frozen=True)
class DatasetGraph:
    """Every node goes to a site. A test node does so without its label."""

    edges: Adjacency
    stopping: Mask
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
class LabelledRows:
    """All n rows of a table or of a file of arrays, with their labels, before they are split.

    Attributes:
        features: n × d, or n images. A table's are n × 0, as it is encoded last.
        classes: The names of the C classes.
        evidence: n × C, as the source gives it: before any ``decisions``.
        truth: The n true labels, if they are known. One of C or more is in ``other_labels``.
        splits: The splits that the file brings with it.
        graph: The edges, if the rows are nodes.
        test_set: The features and labels of a built-in data set's separate test rows.
        cells: The table that the rows are from. Only a table has the attributes that follow.
        other_labels: The true labels that name no class.
        sites: Each row's site, if a column or its file names one.
        ids: What tells the rows apart. See `fedsift.data.identity`.
        decisions: What a reviewer has decided on each row.
    """

    features: Features
    classes: list[str]
    evidence: Evidence
    truth: Labels | None
    splits: list[Split] = field(default_factory=list)
    graph: Adjacency | None = None
    test_set: tuple[Features, Labels] | None = None
    cells: TableSource | None = None
    other_labels: list[str] = field(default_factory=list)
    sites: Names | None = None
    ids: Names | None = None
    decisions: Decisions | None = None

    @cached_property
    def given(self) -> Labels:
        """Each row's single label, or ``NO_LABEL`` if it has none or several."""
        return single_labels(self.evidence)

    @property
    def scored_labels(self) -> Labels:
        """The labels that test rows are scored on: the true ones, if they are known."""
        return self.given if self.truth is None else self.truth

    @property
    def strata(self) -> Labels:
        """The labels that partitions go by: the single label, else the truth if it is known."""
        return np.where(self.given == NO_LABEL, self.scored_labels, self.given)

    @property
    def test_strata(self) -> Labels:
        """The labels that test rows are drawn by. They show only whether a row has a true label."""
        only_true = (self.given == NO_LABEL) & (self.scored_labels != NO_LABEL)
        return np.where(only_true, self.evidence.shape[1], self.given)


@dataclass(frozen=True)
class Dataset:
    """The sites' rows before they are shared among sites, and the test rows.

    A true or test label of ``len(classes)`` or more is a class that no training row is given.
    """

    classes: list[str]
    features: Features
    evidence: Evidence
    strata: Labels  # see `LabelledRows.strata`
    truth: Labels | None
    rows: Indices
    trained: int  # this many first rows train; the rest are only audited
    test_features: Features
    test_labels: Labels
    source_rows: int  # how many were read
    files: Names | None = None
    sites: Names | None = None
    decisions: Decisions | None = None  # ``evidence`` has them already
    ids: Names | None = None
    groups: Groups | None = None
    cells: TableSource | None = None
    graph: DatasetGraph | None = None
    settings: dict[str, Any] = field(default_factory=dict)  # the keys that the file decided

    def site(self, name: str, places: Indices) -> SiteData:
        """Return a copy of the rows at these places, without their true labels."""
        return SiteData(
            name,
            features=self.features[places],
            evidence=self.evidence[places],
            rows=self.rows[places],
            files=None if self.files is None else self.files[places],
            decisions=None if self.decisions is None else self.decisions[places],
            ids=None if self.ids is None else self.ids[places],
            groups=None if self.groups is None else self.groups[places],
            held=int((places >= self.trained).sum()),
            sheet=self.cells.sheet(places) if self.cells else None,
            site_in_id=bool(self.cells and self.cells.site_in_id),
        )
