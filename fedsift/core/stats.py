"""What the server knows about the data before training: each site's totals, and a summary."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from pydantic import BaseModel, ConfigDict, model_validator

from fedsift.core.result_fields import Count

SPARSE = 0.1  # rows count as sparse if a smaller share of their values is non-zero


class SiteStats(BaseModel):
    """A site's totals, which it reports before the first round.

    Attributes:
        trainer: The name of its trainer.
        rows: Its training rows.
        held: Its held-out rows, which are only audited.
        labelled: The rows that train on a label or a candidate set.
        stopping: The rows whose labels only decide when to stop.
        counts: Its single labels, by class.
        sets: The rows, held out or not, with several labels.
        boundary: The nodes of the whole graph with an edge that is honoured across sites.
        nonzero: The non-zero values among its features.
        negative: Whether any of those is negative.
        featureless: Whether its rows have no features.
    """

    model_config = ConfigDict(extra="forbid", frozen=True)

    trainer: str
    rows: Count = 0
    held: Count = 0
    labelled: Count = 0
    stopping: Count = 0
    counts: list[Count] = []
    sets: Count = 0
    boundary: Count = 0
    nonzero: Count = 0
    negative: bool = False
    featureless: bool = False

    @property
    def ambiguous(self) -> int:
        """The number of training rows with a candidate set."""
        return self.labelled + self.stopping - sum(self.counts)

    @model_validator(mode="after")
    def _adds_up(self) -> Self:
        if not sum(self.counts) <= self.labelled + self.stopping <= self.rows:
            raise ValueError("it counts more labels than rows")
        return self


@dataclass(frozen=True)
class DatasetInfo:
    """A summary of all sites' data, by which methods choose defaults and check their settings.

    Attributes:
        shape: The shape of one row.
        graph: Whether the user gave a graph.
        mirrors: Whether an image keeps its class when it is mirrored.
        sites: Each site's totals.
        words: Whether the features are the words of free text, and perhaps categories.
        numbers: For a plain table, the indices of the features that come from numeric columns.
        floats: Whether the images were given from Python, as floats.
        normalised: Whether those floats are on another scale than 0 to 1.
    """

    shape: tuple[int, ...]
    graph: bool
    mirrors: bool
    sites: Mapping[str, SiteStats]
    words: bool = False
    numbers: tuple[int, ...] | None = None
    floats: bool = False
    normalised: bool = False

    @property
    def images(self) -> bool:
        """Whether the rows are images."""
        return len(self.shape) == 3

    @property
    def sparse(self) -> bool:
        """Whether the rows are like counts of words: mostly zero, and never negative."""
        sites = self.sites.values()
        value_count = sum(site.rows + site.held for site in sites) * self.shape[0]
        is_mostly_zero = sum(site.nonzero for site in sites) < SPARSE * value_count
        has_negatives = any(site.negative for site in sites)
        return is_mostly_zero and not self.images and not has_negatives

    @property
    def featureless(self) -> bool:
        """Whether no site's rows have features."""
        return all(site.featureless for site in self.sites.values())

    @property
    def stopping(self) -> bool:
        """Whether some labels are set aside to decide when to stop."""
        return any(site.stopping for site in self.sites.values())

    @property
    def labelled(self) -> dict[str, int]:
        """Each site's number of training rows with a label or a candidate set."""
        return {name: site.labelled + site.stopping for name, site in self.sites.items()}

    @property
    def rows(self) -> dict[str, int]:
        """Each site's number of training rows."""
        return {name: site.rows for name, site in self.sites.items()}

    @property
    def counts(self) -> list[int]:
        """The number of single labels of each class, over all sites."""
        return label_counts(self.sites)


def label_counts(sites: Mapping[str, SiteStats]) -> list[int]:
    """Return the number of single labels of each class, over all sites."""
    counts_by_site = [site.counts for site in sites.values()]
    return [sum(class_counts) for class_counts in zip(*counts_by_site, strict=True)]
