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

from fedsift.core.arrays import Indices, Mask
from fedsift.core.decisions import Decisions
from fedsift.core.evidence import NO_LABEL, Evidence, Labels, single_labels
from fedsift.core.site import Groups
from fedsift.data.array_types import Features, Names, Values
from fedsift.data.columns.encoders import Encoder
from fedsift.data.graph import Adjacency
from fedsift.data.sheet import Sheet
from fedsift.data.site_data import SiteData
from fedsift.data.tables import Table


class DataSchema(BaseModel):
    """How all sites have agreed to read their rows. The fields are settled in this order.

    Attributes:
        layout: The names of a table's columns, in order.
        unused: The columns that settings name, and that are therefore no features. The label's
            comes first. Those of the true label, site, id and group follow, where there are any.
        classes: The names of the C classes.
        encoder: Turns rows into features.
    """

    model_config = ConfigDict(frozen=True)

    layout: list[str] = []
    unused: list[str] = []
    classes: list[str] = []
    encoder: Encoder | None = None


@dataclass(frozen=True)
class Split:
    """The indices of the training rows, the test rows, and the rows for early stopping."""

    train: Indices
    test: Indices
    stopping: Indices = field(default_factory=lambda: np.zeros(0, np.int64))


@dataclass(frozen=True)
class DatasetGraph:
    """What a graph adds to a `Dataset`. All n nodes go to the sites, test nodes without a label.

    Attributes:
        edges: n × n, the weights of the edges.
        stopping: n, marks the nodes whose labels decide early stopping.
        test_labels: n, the test nodes' labels, with ``NO_LABEL`` for every other node.
    """

    edges: Adjacency
    stopping: Mask
    test_labels: Labels


@dataclass(frozen=True)
class ValidationRows:
    """The m validation rows' labels as the source gives them, to which their sites may add noise.

    The rows themselves are a `Dataset`'s test rows, in the same order, or nodes of its graph.

    Attributes:
        evidence: m × C, with any decisions applied.
        strata: As `LabelledRows.strata`.
        places: Each row's place among all rows that were read, or among the graph's nodes.
        sites: Each row's site, if a column or its file names one.
        is_decided: Marks the labels that a reviewer has decided.
    """

    evidence: Evidence
    strata: Labels
    places: Indices
    sites: Names | None
    is_decided: Mask


@dataclass(frozen=True)
class TableSource:
    """A table's n rows before encoding, with the role of each column.

    Fields and arguments of this type are named ``cells``.

    Attributes:
        table: The rows.
        test: The test rows. There are none until `pipeline.split` has set them apart.
        columns: The columns that may become features.
        keep: The columns of ``data.keep``, which are features even if they look like identifiers
            or give the label away.
        roles: The column that each setting names, by the setting's key, such as "data.label".
        image: The column of images, if there is one.
        shapes: n × 5, each image's channels, height, width, and the two ends of its pixel range.
        labels: n, the label cells as text.
        marks: The number of rows with each spelling that was read as no label, such as "?".
        protected: n, marks the labels that the audit must not overwrite in corrected.csv.
        vectors: The length of the vectors, for each column whose cells hold vectors.
    """

    table: Table
    test: Table
    columns: list[str]
    keep: list[str]
    roles: dict[str, str]
    image: str | None
    shapes: Values | None
    labels: pd.Series
    marks: Counter[str]
    protected: Mask
    vectors: dict[str, int]

    @property
    def site_in_id(self) -> bool:
        """Whether rows are identified by site and id together, as sites may reuse an id."""
        return {"data.id", "data.site"} <= self.roles.keys()

    def sheet(self, rows: Indices) -> Sheet:
        """Return the original cells of these rows, for the reports and corrected.csv."""
        table = self.table.take(rows)
        labels = self.labels.take(rows)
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
        """The strata from which test rows are drawn: the given labels, and one extra stratum.

        That one has the rows with a true label but no single given label. So the split depends on
        whether a true label is known, and never on its value.
        """
        only_true = (self.given == NO_LABEL) & (self.scored_labels != NO_LABEL)
        return np.where(only_true, self.evidence.shape[1], self.given)


@dataclass(frozen=True)
class Dataset:
    """The n rows that go to the sites, before they are shared among them, and the test rows.

    A true or test label of ``len(classes)`` or more is a class that no training row is given.
    Attributes that are not listed here are as in `LabelledRows`.

    Attributes:
        evidence: n × C, with any ``decisions`` applied.
        rows: n, each row's number in its source, from 0.
        trained: The number of training rows, which come first. The others are only audited.
        source_rows: The number of rows that were read.
        files: n, each row's source file, if there are several.
        groups: The rows that belong together, by ``data.group`` or as copies.
        validation: Set if the validation labels are to be noisy. They then replace the test labels.
        settings: The values that the data has decided, by key, such as "data.split".
    """

    classes: list[str]
    features: Features
    evidence: Evidence
    strata: Labels
    truth: Labels | None
    rows: Indices
    trained: int
    test_features: Features
    test_labels: Labels
    source_rows: int
    files: Names | None = None
    sites: Names | None = None
    decisions: Decisions | None = None
    ids: Names | None = None
    groups: Groups | None = None
    cells: TableSource | None = None
    graph: DatasetGraph | None = None
    validation: ValidationRows | None = None
    settings: dict[str, Any] = field(default_factory=dict)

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
