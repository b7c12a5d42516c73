"""What the server knows of each site, and what defaults may depend on."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from pydantic import BaseModel, ConfigDict, model_validator

from fedsift.core.task import Count

SPARSE = 0.1  # the share of values up to which rows count as mostly zero


class SiteStats(BaseModel):
    """A site's totals, which it reports before the first round."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    trainer: str
    rows: Count = 0  # that train
    held: Count = 0  # that are only audited
    labelled: Count = 0  # that train on a label or a candidate set
    stopping: Count = 0  # whose labels only decide when to stop
    counts: list[Count] = []  # single labels, by class
    sets: Count = 0  # rows, held out or not, with several labels
    boundary: Count = 0  # the whole graph's nodes with an edge that is honoured across sites
    nonzero: Count = 0  # values among its features
    negative: bool = False  # whether any of them is
    featureless: bool = False

    @property
    def ambiguous(self) -> int:
        """The rows with a candidate set."""
        return self.labelled + self.stopping - sum(self.counts)

    @model_validator(mode="after")
    def _adds_up(self) -> Self:
        if not sum(self.counts) <= self.labelled + self.stopping <= self.rows:
            raise ValueError("it counts more labels than rows")
        return self


@dataclass(frozen=True)
class DatasetInfo:
    shape: tuple[int, ...]  # of one row
    graph: bool  # the user gave one
    mirrors: bool  # a mirror image has the same class
    sites: Mapping[str, SiteStats]
    words: bool = False  # the features are words of free text, and perhaps categories
    numbers: tuple[int, ...] | None = None  # a plain table's: the features that are numbers
    floats: bool = False  # images come as floats, from Python
    normalised: bool = False  # and not from 0 to 1

    @property
    def images(self) -> bool:
        return len(self.shape) == 3

    @property
    def sparse(self) -> bool:
        """Whether the rows are like counts of words: mostly zero, and never negative."""
        sites = self.sites.values()
        values = sum(s.rows + s.held for s in sites) * self.shape[0]
        few = sum(s.nonzero for s in sites) < SPARSE * values
        return few and not self.images and not any(s.negative for s in sites)

    @property
    def featureless(self) -> bool:
        return all(site.featureless for site in self.sites.values())

    @property
    def stopping(self) -> bool:
        """Whether some labels are set aside to decide when to stop."""
        return any(site.stopping for site in self.sites.values())

    @property
    def labelled(self) -> dict[str, int]:
        """By site, the rows with a label or a candidate set."""
        return {name: s.labelled + s.stopping for name, s in self.sites.items()}

    @property
    def rows(self) -> dict[str, int]:
        return {name: site.rows for name, site in self.sites.items()}

    @property
    def counts(self) -> list[int]:
        return label_counts(self.sites)


def label_counts(sites: Mapping[str, SiteStats]) -> list[int]:
    """Return the single labels of all sites, by class."""
    return [sum(column) for column in zip(*(site.counts for site in sites.values()), strict=True)]
