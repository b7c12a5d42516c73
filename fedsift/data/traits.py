"""What defaults may depend on."""

from dataclasses import dataclass

from fedsift.data.site_data import Features

_SPARSE = 0.1


@dataclass(frozen=True)
class Traits:
    shape: tuple[int, ...]  # of one row
    sparse: bool  # see `is_sparse`
    graph: bool  # the user gave one
    stopping: bool  # some labels are set aside to decide when to stop
    labelled: dict[str, int]  # by site, the rows with a label or a candidate set
    rows: dict[str, int]  # by site
    counts: list[int]  # by class, the single labels

    @property
    def images(self) -> bool:
        return len(self.shape) == 3


def is_sparse(features: Features) -> bool:
    """Say whether these are rows like counts of words: mostly zero, and never negative."""
    return features.ndim == 2 and (features != 0).mean() < _SPARSE and features.min() >= 0
