"""Follow decided rows among *twins*: rows whose cells are equal, except perhaps for the label.

Without ``data.id``, a row's id comes from its cells, and twins are numbered in their order. So once
the data has been sorted, a line's id may name another twin than the one that was decided. Only the
labels can then tell them apart.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from fedsift.data.decisions.row_matching import NOT_FOUND
from fedsift.data.identity import without_twin_number


@dataclass(frozen=True)
class Twin:
    """One of several twins, as an audit file lists it.

    Attributes:
        place: The place of the row that its id names now, which may be another of the twins.
        label: Its label when it was audited.
        decided_label: The class that was decided, or ``label`` if it is dropped or unsure. None if
            it is undecided.
    """

    place: int
    label: str
    decided_label: str | None


def twin_groups(keys: pd.DataFrame, decided_places: pd.Series) -> pd.Series:
    """Find the groups of twins that hold a decided row.

    Args:
        keys: The rows of the data, as `row_matching` describes them, indexed by place.
        decided_places: The places that the decided lines name.

    Returns:
        The number of each such twin's group, indexed by the twin's place.
    """
    ids = keys["id"].astype(str)
    contents = without_twin_number(ids)
    rows = pd.DataFrame({"file": keys.get("file", ""), "content": contents})
    is_twin = contents != ids
    group_of = rows[is_twin].groupby(["file", "content"]).ngroup()
    decided_groups = group_of[group_of.index.isin(decided_places)]
    return group_of[group_of.isin(decided_groups)]


def follow_twins(listed: Sequence[Twin], labels: dict[int, str]) -> dict[int, int]:
    """Find the decided rows in one group of twins, which sorting may have put in another order.

    A decided row has its old label or, if the source has been corrected, its new one. Rows with
    one label are interchangeable, and keep their order where they can.

    Args:
        listed: The twins that audit files list.
        labels: The label that each twin has now, by its place.

    Returns:
        For the place that each decided row had, the one that it has now, or `NOT_FOUND`.
    """
    expected_labels = _expected_labels(listed, Counter(labels.values()))
    return _assign_places(expected_labels, labels)


def _expected_labels(listed: Sequence[Twin], rows_by_label: Counter[str]) -> dict[int, str | None]:
    """Say, by its old place, which label each decided row has now. None if no row has either."""
    undecided = Counter(twin.label for twin in listed if twin.decided_label is None)
    unclaimed = rows_by_label.copy()
    expected: dict[int, str | None] = {}
    for twin in listed:
        if twin.decided_label is None:
            continue
        possible = [label for label in (twin.label, twin.decided_label) if unclaimed[label] > 0]
        if not possible:
            expected[twin.place] = None
            continue
        # Prefer a label with more rows than the undecided ones account for.
        plentiful = [label for label in possible if unclaimed[label] > undecided[label]]
        chosen = (plentiful or possible)[0]
        expected[twin.place] = chosen
        unclaimed[chosen] -= 1
    return expected


def _assign_places(expected: dict[int, str | None], labels: dict[int, str]) -> dict[int, int]:
    """Give each row a place with its ``expected`` label: its old place, or the first vacant one."""
    places = {place: place for place, label in expected.items() if labels[place] == label}

    vacant_by_label: defaultdict[str | None, deque[int]] = defaultdict(deque)
    for place in sorted(labels.keys() - places.keys()):
        vacant_by_label[labels[place]].append(place)

    for old_place in sorted(expected.keys() - places.keys()):
        vacant = vacant_by_label[expected[old_place]]
        places[old_place] = vacant.popleft() if vacant else NOT_FOUND
    return places
