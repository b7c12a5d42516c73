"""What a method may send. Methods ask this, in place of reading the privacy settings."""

from dataclasses import dataclass
from typing import Any, Self, overload

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from fedsift.config.schema import Config
from fedsift.privacy import withholding


@dataclass(frozen=True)
class Limits:
    """The limits that a run puts on what leaves a site.

    A task finds them at ``context.limits``, and server code calls ``Limits.of(config)``.

    Attributes:
        min_rows: A site sends no sum over fewer rows than this.
        must_hide_rows: Whether the run promises that no row can be rebuilt from a total. A method
            then keeps its sums as narrow, and as jittered, as `hiding` says, even where that costs
            accuracy.
        allows_exact_figures: Whether anything that depends on a site's rows may leave it without
            noise, such as a logged loss. Differential privacy forbids that.
    """

    min_rows: int
    must_hide_rows: bool = False
    allows_exact_figures: bool = True

    @classmethod
    def of(cls, config: Config) -> Self:
        """Return the limits of a run. ``must_hide_rows`` is final once its defaults are set."""
        settings = config.privacy
        return cls(
            min_rows=settings.least_rows,
            must_hide_rows=settings.level == "masked",
            allows_exact_figures=not settings.epsilon,
        )

    @overload
    def allows_sum(self, rows: float) -> bool: ...

    @overload
    def allows_sum(self, rows: NDArray[Any]) -> NDArray[np.bool_]: ...

    def allows_sum(self, rows: float | NDArray[Any]) -> bool | NDArray[np.bool_]:
        """Say whether a sum over this many rows may be sent. An array gets an answer per entry."""
        return rows >= self.min_rows

    def common_classes(self, memberships: Tensor) -> Tensor:
        """Mark the C classes whose sums may be sent, given a site's n × C class weights."""
        return withholding.is_common(memberships, self.min_rows)

    def without_rare_classes(self, memberships: Tensor) -> Tensor:
        """Return a site's n × C class weights, with zeros for the classes that it must withhold."""
        return memberships * self.common_classes(memberships)

    def exposed_classes(self, site_counts: NDArray[np.int64]) -> NDArray[np.bool_]:
        """Mark the C classes that even a total would not hide, given sites × C counts of rows."""
        return withholding.exposed_classes(site_counts, self.min_rows)
