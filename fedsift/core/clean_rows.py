"""The interface of a function that simulates label noise, whether it is built in or a user's.

Only a simulation makes `CleanRows`, and it discards them once the noise is added. So no strategy
or trainer can reach a true label through them.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedsift.core.evidence import NO_LABEL, Evidence, Labels, single_labels


@dataclass(frozen=True)
class CleanRows:
    """One site's n rows, before noise is added to their labels.

    Attributes:
        evidence: n × C booleans, the labels as they were read: one True for a single label,
            several for a candidate set, and all for no label.
        classes: The names of the C classes of all sites together.
        rate: This site's noise rate, above 0 and at most 1.
        site: The site's name.
        seed: The data's seed, for draws that must be the same at every site.
    """

    evidence: Evidence
    classes: list[str]
    rate: float
    site: str
    seed: int
    _read_features: Callable[[], NDArray[Any]] = field(repr=False)

    @cached_property
    def labels(self) -> Labels:
        """Each row's class number, or ``NO_LABEL`` if it has no label or several candidates."""
        return single_labels(self.evidence)

    @cached_property
    def features(self) -> NDArray[Any]:
        """The encoded rows, n × d or n images. They are read on first use."""
        return self._read_features()

    def present_classes(self) -> Labels:
        """Return the classes that occur as a single label in these rows, in ascending order."""
        return np.unique(self.labels[self.labels != NO_LABEL])


NoiseFunction = Callable[[CleanRows, np.random.Generator], ArrayLike]
"""A kind of noise. It returns n class numbers, or n × C evidence."""
