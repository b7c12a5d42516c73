"""The rows of all sites under review as plain arrays, to filter and sort without a data frame."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from fedsift.core.arrays import Array, Indices
from fedsift.core.evidence import Labels, single_labels
from fedsift.data.array_types import Names
from fedsift.data.labels.coding import given_names
from fedsift.reviewing.site_state import SiteState


@dataclass(frozen=True, eq=False)
class Rows:
    """What the audit says of N rows, each as if it had no decision. Only a Learn changes that.

    A row's *key* is its index in these arrays: its site's entry in ``starts``, plus its place.

    Attributes:
        starts: For each site, the key of its first row.
        site: N, the index of the row's site.
        place: N, the row's index at that site.
        label: N, the class that it came with, or ``NO_LABEL`` for none or several.
        label_text: N, that label as text.
        suggested: N, the likeliest class.
        suspicion: N, the probability that the label is wrong.
        action: N, "keep", "review", "relabel" or "fill".
        queue: All N keys, in the order in which the reviewer is asked. The sites take turns by
            their sizes, so that each row is about as likely to be sampled. Rows decided before the
            queue was drawn come first, so one whose decision is undone is asked about at once.
    """

    starts: Indices
    site: Indices
    place: Indices
    label: Labels
    label_text: Names
    suggested: Labels
    suspicion: Array
    action: NDArray[np.str_]
    queue: Indices

    @classmethod
    def of(cls, states: Sequence[SiteState]) -> Self:
        """Join the sites' rows."""
        sizes = np.array([len(state.answers) for state in states])
        verdicts = [state.undecided_verdicts() for state in states]
        classes = states[0].stored.classes
        # Sorting by how far each row is through its site's queue makes the sites take turns.
        queue_places = [state.lesson.places for state in states]
        queue_fractions = [(places - 1) / max(places.max(), 1) for places in queue_places]
        return cls(
            starts=sizes.cumsum() - sizes,
            site=np.arange(len(states)).repeat(sizes),
            place=np.concatenate([np.arange(size) for size in sizes]),
            label=np.concatenate([single_labels(state.original) for state in states]),
            label_text=np.concatenate([given_names(state.original, classes) for state in states]),
            suggested=np.concatenate([site.suggested for site in verdicts]),
            suspicion=np.concatenate([site.suspicion for site in verdicts]),
            action=np.concatenate([site.action for site in verdicts]),
            queue=np.concatenate(queue_fractions).argsort(kind="stable"),
        )
