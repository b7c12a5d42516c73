"""Stage 3, bounds: how many labels are surely wrong, and which can be changed without a review.

A label is *disputed* if the judge prefers another class. Disputes alone prove nothing, since
classes that overlap explain them as well as wrong labels do. What helps is a limit on the judge's
own errors, and there are two:

- **Unlikely classes.** The judge's errors thin out down its ranking, and random mistakes do not.
- **Cleaner sites.** On equally sure rows, the disputes at other sites limit the errors at this one.

Everything here works on a *tally*: rows counted by how sure the judge is, in `LEVELS` of equal size
from the surest down, and by the zone of its ranking in which their label falls.
"""

import math
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from fedsift.auditing.stages import thresholds
from fedsift.core.evidence import Labels
from fedsift.core.tensors import Array

LEVELS = 8
ZONES = 4
AGREED, RUNNER_UP, MIDDLE, FAR = range(ZONES)

_RUNNER_UP_SHARE = 0.1  # of the other classes; errors crowd there, and say little of the rest
_FAR_SHARE = 0.75
_FOUND_SHARE = 0.125  # of a class's labels: see `found_classes`
_THINNING_STEPS = 4

Mask = NDArray[np.bool_]


def zone_widths(classes: int) -> tuple[int, int, int]:
    """Return how many of the C − 1 other classes are runners-up, in the middle and far down."""
    others = classes - 1
    runners_up = int(_RUNNER_UP_SHARE * others)
    near = max(round((1 - _FAR_SHARE) * others), 1)
    return runners_up, near - runners_up, others - near


def found_classes(predicted_counts: Array, label_counts: Array) -> Mask:
    """Mark the classes that the judge predicts at times. Any other ranks low even where true."""
    return np.asarray(predicted_counts >= _FOUND_SHARE * label_counts)


def zones_of(ranks: Labels, labels: Labels, found: Mask) -> Labels:
    """Return each row's zone. The label of a class that is not ``found`` never counts as far."""
    runners_up, middle, _ = zone_widths(len(found))
    zones = np.digitize(ranks, [1, 1 + runners_up, 1 + runners_up + middle])
    return np.where((zones == FAR) & ~found[labels], RUNNER_UP, zones)


def tally(levels: Labels, zones: Labels) -> Array:
    """Count rows, as `LEVELS` × `ZONES`."""
    counts = np.bincount(levels * ZONES + zones, minlength=LEVELS * ZONES)
    return counts.reshape(LEVELS, ZONES).astype(float)


def disputes(counts: Array) -> Array:
    """Sum the zones of a tally in which the judge prefers another class."""
    return np.asarray(counts[..., AGREED + 1 :].sum(-1))


def critical_value(claims: int) -> float:
    """Return the z at which so many one-sided bounds hold together (Bonferroni).

    Each claim takes the best of several levels, which overlap so much that they count as two.
    """
    return NormalDist().inv_cdf(1 - (1 - thresholds.CONFIDENCE) / (2 * claims))


@dataclass(frozen=True)
class ErrorLimit:
    """A limit on the judge's own errors, as shares of the rows, for each level with all surer ones.

    Attributes:
        zone: The limit applies to the disputes in this zone and in all later ones.
        errors: The share of rows whose true class is not the judge's first choice.
        errors_in_zone: The share whose true class the judge ranks in that zone or a later one.
    """

    zone: int
    errors: Array
    errors_in_zone: Array

    def precise_levels(self, counts: Array, margin: float) -> int:
        """Return how many of a tally's surest levels can be relabelled with `RELABEL_PRECISION`.

        A relabel is wrong if the label was right, or if the judge errs on a wrong label too.
        ``margin`` is in standard deviations of the number of such relabels.
        """
        surest = counts.cumsum(0)
        changes = surest[:, self.zone :].sum(1)
        wrong_changes = self.errors_in_zone * surest.sum(1) + self.errors * changes
        wrong_changes += margin * np.sqrt(wrong_changes)
        is_precise = wrong_changes <= (1 - thresholds.RELABEL_PRECISION) * changes
        return int(np.flatnonzero(is_precise & (changes > 0)).max(initial=-1)) + 1


@dataclass(frozen=True)
class UnlikelyClasses:
    """The bound from labels that the judge ranks far down.

    Let F and M be the far and the middle disputes per class. Wrong labels add the same N to both.
    The judge's own errors thin out: F − N ≤ θ (M − N). So N ≥ (F − θM) / (1 − θ).

    θ is ε^(log₁₀ C), where ε limits the judge's error rate, and at least `LEAST_THINNING`. The
    zones lie further apart the more classes there are, and a judge at chance proves nothing.
    The bound assumes that wrong labels are no commoner on sure rows than on the rest.

    Attributes:
        thinning: θ.
    """

    classes: int
    thinning: float

    @classmethod
    def of(cls, overall: Array, classes: int) -> "UnlikelyClasses":
        """Start from ε as the share of all disputes, and take off what is proven to be noise."""
        disputed_share = float(disputes(overall).sum() / max(overall.sum(), 1))
        proven_share = 0.0
        for _ in range(_THINNING_STEPS):
            error_rate = max(disputed_share - proven_share, 0)
            thinning = np.clip(error_rate ** math.log10(classes), thresholds.LEAST_THINNING, 0.99)
            bound = cls(classes, float(thinning))
            proven_share = bound.wrong_share(overall, critical_value(1))
        return bound

    @property
    def _middle_weight(self) -> float:
        """θ, rescaled to apply to a tally's counts, as the zones differ in their widths."""
        _, middle_width, far_width = zone_widths(self.classes)
        return self.thinning * far_width / middle_width

    def wrong_share(self, counts: Array, z: float) -> float:
        """Return a lower bound on the share of wrong labels, for the tally of one site or all."""
        _, _, far_width = zone_widths(self.classes)
        if not far_width or not counts.any():
            return 0.0
        surest = counts.cumsum(0)  # each level, with all surer ones
        rows = surest.sum(1)
        middle_weight = self._middle_weight
        # Random wrong labels fall into the far zone in proportion to its width. With few classes,
        # one systematic confusion can put them all there, so a least share is assumed.
        far_share = max(far_width / (self.classes - 1), _FAR_SHARE)
        scale = 1 / far_share / (1 - self.thinning)
        wrong = scale * (surest[:, FAR] - middle_weight * surest[:, MIDDLE])
        wrong = wrong.clip(0, disputes(surest))

        count_variance = surest[:, FAR] + 1 + middle_weight**2 * (surest[:, MIDDLE] + 1)  # Poisson
        # A finite-population correction: the bound is for this table, whose number of wrong labels
        # is fixed. It grows with the share of the table that these levels cover.
        correction = wrong * rows / rows[-1]
        variance = (scale**2 * count_variance - correction).clip(min=0)
        shares = (wrong - z * np.sqrt(variance)) / rows.clip(min=1)
        return max(float(shares.max()), 0.0)

    def error_limits(self, overall: Array) -> list[ErrorLimit]:
        """Return one for all disputes and one for the far ones, from the tally of all sites.

        Each counts one more error than was seen, since seeing none does not prove a rate of 0.
        """
        _, _, far_width = zone_widths(self.classes)
        surest = overall.cumsum(0)
        rows = surest.sum(1).clip(min=1)
        middle_weight = self._middle_weight
        far_wrong = (surest[:, FAR] - middle_weight * surest[:, MIDDLE]) / (1 - self.thinning)
        far_wrong = far_wrong.clip(0, surest[:, FAR])
        errors = disputes(surest) - far_wrong * (self.classes - 1) / max(far_width, 1)
        far_errors = surest[:, FAR] - far_wrong
        error_rates = (errors.clip(min=0) + 1) / rows
        return [
            ErrorLimit(RUNNER_UP, error_rates, error_rates),
            ErrorLimit(FAR, error_rates, (far_errors + 1) / rows),
        ]


@dataclass(frozen=True)
class CleanerSites:
    """The bound from what the cleaner sites dispute on equally sure rows.

    Their disputes include their own wrong labels, so they overstate the judge's errors. What a site
    has beyond that is noise, or another rule of labelling.

    Attributes:
        errors: For each level with all surer ones, the expected number of the judge's errors at
            this site, estimated on the high side.
        variances: The sampling variance of each entry of ``errors``.
        row_weights: What one more dispute at the cleaner sites would add to ``errors``, on average.
    """

    errors: Array
    variances: Array
    row_weights: Array

    @classmethod
    def compare(
        cls, counts: Array, reference: Array, levels: Labels, allowances: Array
    ) -> "CleanerSites":
        """Standardise the cleaner sites' rate of disputes to this site's rows.

        Args:
            counts: This site's tally.
            reference: That of the cleaner sites, without this one.
            levels: n, of this site's rows.
            allowances: n, from `mix_allowances`.
        """
        reference_rows = reference.sum(1)
        reference_disputes = disputes(reference)
        rates = (reference_disputes / reference_rows.clip(min=1))[levels]
        # An allowance multiplies the odds of an error. This is the factor on its probability.
        factors = allowances / (1 + (allowances - 1) * rates)
        is_matched = reference_rows > 0
        weights = np.bincount(levels, factors, LEVELS) / reference_rows.clip(min=1) * is_matched

        errors = np.where(is_matched, weights * reference_disputes, disputes(counts))
        rows = counts.sum(1)
        row_weights = (weights * rows).cumsum() / rows.cumsum().clip(min=1)
        return cls(errors.cumsum(), (weights**2 * reference_disputes).cumsum(), row_weights)

    def wrong_share(self, counts: Array, z: float) -> float:
        """Return a lower bound on the share of wrong labels, for this site's tally."""
        # As in Wilson's interval, errors that the reference has missed add variance of their own.
        skew = z * self.row_weights / 2
        margins = z * (skew + np.sqrt(self.variances + self.errors + skew**2))
        excess = disputes(counts).cumsum() - self.errors - margins
        return max(float(excess.max()), 0.0) / max(float(counts.sum()), 1)

    def error_limit(self, counts: Array) -> ErrorLimit:
        """Return the limit for this site's tally, with one error added at the cleaner sites."""
        rates = (self.errors + self.row_weights) / counts.sum(1).cumsum().clip(min=1)
        return ErrorLimit(RUNNER_UP, rates, rates)


def mix_allowances(site_labels: Array, other_labels: Array) -> Array:
    """Return, for each predicted class, by what factor the odds of an error may be higher here.

    Where a class is rarer, predicting it is wrong more often, by the ratio of the odds against it.
    So a site with sicker patients is not called noisier.

    Args:
        site_labels: C, this site's counts of labels.
        other_labels: C, those of all other sites.
    """

    def odds_against(counts: Array) -> Array:
        return np.asarray((counts.sum() - counts + 1) / (counts + 1))

    ratios = odds_against(site_labels) / odds_against(other_labels)
    return np.asarray(thresholds.SITE_ALLOWANCE * ratios.clip(min=1))


def cleaner_rows(zones: Labels, disputed_share: float) -> Mask:
    """Mark the rows that a site adds to the reference of the cleaner sites.

    Each half counts if the *other* half has no more disputes than is usual. Choosing by the very
    rows that are counted would make the reference look too good.
    """
    halves = np.arange(len(zones)) % 2
    chosen = np.zeros(len(zones), bool)
    for half in (0, 1):
        is_disputed = zones[halves != half] != AGREED
        chosen[halves == half] = is_disputed.sum() <= disputed_share * len(is_disputed)
    return chosen


def safe_to_relabel(
    limits: list[ErrorLimit],
    counts: Array,
    levels: Labels,
    zones: Labels,
    confidence: Array,
    share_of_rows: float,
) -> Mask:
    """Mark the rows whose label can be changed without a review, by any of the limits.

    Args:
        counts: The site's tally.
        levels: n, each row's level of sureness.
        zones: n, the zone in which each row's label falls.
        confidence: n, the noise model's probability that the judge's class is the true one.
        share_of_rows: This site's share of all rows. The precision is meant for all sites together,
            so each site's margin shrinks by the square root of its share.
    """
    margin = thresholds.RELABEL_MARGIN * math.sqrt(share_of_rows)
    is_probable = confidence >= thresholds.RELABEL_PRECISION
    is_nearly_certain = confidence >= thresholds.RELABEL_ABOVE
    is_safe = np.zeros(len(levels), bool)
    for limit in limits:
        with_margin = is_probable & (levels < limit.precise_levels(counts, margin))
        without_margin = is_nearly_certain & (levels < limit.precise_levels(counts, 0))
        is_safe |= (zones >= limit.zone) & (with_margin | without_margin)
    return is_safe


def few_disputes(counts: Array, kappa: float) -> float | None:
    """Return an upper bound on a tally's share of disputes, if that leaves little room for noise.

    Mistakes that the judge has learned are not disputed, so this bounds only those it can see.
    """
    rows = float(counts.sum())
    disputed = float(disputes(counts).sum())
    if not rows or kappa < thresholds.LEAST_KAPPA:
        return None
    z = NormalDist().inv_cdf(thresholds.CONFIDENCE)
    spread = z * math.sqrt(disputed * (1 - disputed / rows) + z**2 / 4)
    upper = (disputed + z**2 / 2 + spread) / (rows + z**2)  # Wilson's
    return upper if upper < thresholds.FEW_DISPUTES else None


def cohens_kappa(agreed: float, predicted_counts: Array, label_counts: Array) -> float:
    """Return how far judge and labels agree beyond chance: 0 at chance, and 1 at best."""
    rows = max(float(label_counts.sum()), 1)
    by_chance = float(predicted_counts @ label_counts) / rows**2
    return (agreed / rows - by_chance) / max(1 - by_chance, 1e-9)
