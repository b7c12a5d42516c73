"""What the server knows of each site, and what defaults may depend on."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, model_validator

from fedsift.data.arrays import is_featureless
from fedsift.data.evidence import class_counts, is_informative
from fedsift.data.site_data import Features, SiteData

_SPARSE = 0.1

Count = Annotated[int, Field(ge=0, le=2**40)]


class Member(BaseModel):
    """A site's totals, which it tells before the first round."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    trainer: str
    rows: Count = 0  # that train
    held: Count = 0  # that are only audited
    labelled: Count = 0  # that train on a label or a candidate set
    stopping: Count = 0  # whose labels only decide when to stop
    counts: list[Count] = []  # single labels, by class
    boundary: Count = 0  # the whole graph's nodes with an edge that is honoured across sites
    nonzero: Count = 0  # values among its features
    negative: bool = False  # whether any of them is
    featureless: bool = False

    @classmethod
    def of(cls, site: SiteData, trainer: str) -> Member:
        data = site.training()
        labelled = int(is_informative(data.training_evidence()).sum())
        table = site.features if site.features.ndim == 2 else np.zeros(1)
        return cls(
            trainer=trainer,
            rows=len(data.rows),
            held=site.held,
            labelled=labelled,
            stopping=int(is_informative(data.evidence).sum()) - labelled,
            counts=class_counts(data.evidence).tolist(),
            boundary=data.graph.slots.shape[1] if data.graph else 0,
            nonzero=int(np.count_nonzero(table)),
            negative=bool(table.min() < 0),
            featureless=is_featureless(site.features),
        )

    @model_validator(mode="after")
    def _adds_up(self) -> Member:
        if not sum(self.counts) <= self.labelled + self.stopping <= self.rows:
            raise ValueError("it counts more labels than rows")
        return self


@dataclass(frozen=True)
class Traits:
    shape: tuple[int, ...]  # of one row
    graph: bool  # the user gave one
    mirrors: bool  # a mirror image has the same class
    members: Mapping[str, Member]

    @property
    def images(self) -> bool:
        return len(self.shape) == 3

    @property
    def sparse(self) -> bool:
        """See `is_sparse`."""
        members = self.members.values()
        values = sum(m.rows + m.held for m in members) * self.shape[0]
        few = sum(m.nonzero for m in members) < _SPARSE * values
        return few and not self.images and not any(m.negative for m in members)

    @property
    def featureless(self) -> bool:
        return all(member.featureless for member in self.members.values())

    @property
    def stopping(self) -> bool:
        """Whether some labels are set aside to decide when to stop."""
        return any(member.stopping for member in self.members.values())

    @property
    def labelled(self) -> dict[str, int]:
        """By site, the rows with a label or a candidate set."""
        return {name: m.labelled + m.stopping for name, m in self.members.items()}

    @property
    def rows(self) -> dict[str, int]:
        return {name: member.rows for name, member in self.members.items()}

    @property
    def counts(self) -> list[int]:
        """By class, the single labels."""
        return [sum(c) for c in zip(*(m.counts for m in self.members.values()), strict=True)]


def is_sparse(features: Features) -> bool:
    """Say whether these are rows like counts of words: mostly zero, and never negative."""
    return features.ndim == 2 and (features != 0).mean() < _SPARSE and features.min() >= 0
