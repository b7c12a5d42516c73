"""Stage 3, bounds: how many labels are surely wrong, and which can be changed without a review.

A label is *disputed* if the judge prefers another class. Disputes alone prove nothing, since
classes that overlap explain them as well as wrong labels do. What helps is a limit on the judge's
own errors, and there are two:

- **Unlikely classes.** The judge's errors thin out down its ranking, and random mistakes do not.
- **Cleaner sites.** On equally sure rows, the disputes at other sites limit the errors at this one.

Both work on a *tally*, a `LEVELS` × `ZONES` table of row counts, called ``counts`` here. A row's
*level* is how sure the judge is of it: level 0 has the surest eighth of the rows. Its *zone* is
where its label falls in the judge's ranking of the classes:

    AGREED      the judge's first choice; the other zones are disputes
    RUNNER_UP   the first tenth of the other classes, which is empty with ten classes or fewer
    MIDDLE      the rest of their first quarter, and at least one class
    FAR         their last three quarters, which is empty with two classes

One exception: a far label counts as `RUNNER_UP` if the judge hardly ever predicts its class.

The judge errs least on its surest rows, so noise shows best there. Each bound is therefore tried on
level 0, on levels 0 and 1, and so on, and the best is taken. An array that is called *cumulative*
has an entry for each of those tries: for each level together with all surer ones.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from fedsift.auditing.stages import thresholds
from fedsift.core.arrays import Array, Mask
from fedsift.core.evidence import Labels

LEVELS = 8
ZONES = 4
AGREED, RUNNER_UP, MIDDLE, FAR = range(ZONES)

# The widths of two zones, as shares of the C − 1 other classes. The judge's errors crowd among the
# runners-up, so disputes there say little of the rest.
_RUNNER_UP_SHARE = 0.1
_FAR_SHARE = 0.75

_MIN_PREDICTIONS_PER_LABEL = 0.125  # for a class to count as recognised
_THINNING_STEPS = 4


@dataclass(frozen=True)
class NoiseBound:
    """What can be claimed of some labels' noise without a review, as they were before any decision.

    Attributes:
        wrong_rows: A lower bound on the number of wrong labels.
        ceiling: An upper bound on the share of labels that the judge disputes. It is None unless
            the labels look nearly clean: see `dispute_ceiling`.
    """

    wrong_rows: float = 0
    ceiling: float | None = None

    @property
    def can_tell(self) -> bool:
        """Whether the labels are shown to be either noisy or nearly clean."""
        return self.wrong_rows > 0 or self.ceiling is not None

    def with_sites(self, sites: Iterable["NoiseBound"]) -> "NoiseBound":
        """Raise a bound over all sites to the sum of the sites' own bounds, which hold together."""
        summed = math.fsum(site.wrong_rows for site in sites)
        return NoiseBound(max(self.wrong_rows, summed), self.ceiling)


def zone_widths(classes: int) -> tuple[int, int, int]:
    """Return how many of the C − 1 other classes are runners-up, in the middle and far down."""
    others = classes - 1
    runners_up = int(_RUNNER_UP_SHARE * others)
    near = max(round((1 - _FAR_SHARE) * others), 1)
    return runners_up, near - runners_up, others - near


def recognised_classes(predicted_counts: Array, label_counts: Array) -> Mask:
    """Mark the classes that the judge predicts at least an eighth as often as they are given.

    It ranks any other class low even where that is the true one, so a low rank shows no noise.
    """
    return np.asarray(predicted_counts >= _MIN_PREDICTIONS_PER_LABEL * label_counts)


def zones_of(ranks: Labels, labels: Labels, recognised: Mask) -> Labels:
    """Return the zone of each of n rows.

    Args:
        ranks: n, from `Scores.ranks`.
        labels: n, the given labels.
        recognised: C, from `recognised_classes`. A label of any other class is never `FAR`.
    """
    runners_up, middle, _ = zone_widths(len(recognised))
    zones = np.digitize(ranks, [1, 1 + runners_up, 1 + runners_up + middle])
    return np.where((zones == FAR) & ~recognised[labels], RUNNER_UP, zones)


def tally(levels: Labels, zones: Labels) -> Array:
    """Count n rows by their level and zone, in a `LEVELS` × `ZONES` table."""
    counts = np.bincount(levels * ZONES + zones, minlength=LEVELS * ZONES)
    return counts.reshape(LEVELS, ZONES).astype(float)


def disputes(counts: Array) -> Array:
    """Return the number of disputed rows at each level of a tally."""
    return np.asarray(counts[..., AGREED + 1 :].sum(-1))


def critical_value(claims: int) -> float:
    """Return the normal quantile z at which ``claims`` one-sided bounds all hold (Bonferroni).

    Each claim takes the best of several levels, which overlap so much that they count as two.
    """
    return NormalDist().inv_cdf(1 - (1 - thresholds.CONFIDENCE) / (2 * claims))


@dataclass(frozen=True)
class ErrorLimit:
    """An upper limit on the judge's own errors, from which follows how precise relabels would be.

    Attributes:
        zone: The limit is for relabelling the disputes in this zone and in all later ones.
        errors: Cumulative, the share of rows whose true class is not the judge's first choice.
        errors_in_zone: Cumulative, the share whose true class falls in ``zone`` or a later one.
    """

    zone: int
    errors: Array
    errors_in_zone: Array

    def precise_levels(self, counts: Array, margin: float) -> int:
        """Return how many of a tally's surest levels can be relabelled with `RELABEL_PRECISION`.

        A relabel is wrong if the label was right, or if the judge errs on a wrong label too.
        ``margin`` is in standard deviations of the number of such relabels.
        """
        cumulative = counts.cumsum(0)
        changes = cumulative[:, self.zone :].sum(1)
        right_labels_changed = self.errors_in_zone * cumulative.sum(1)
        wrong_changes = right_labels_changed + self.errors * changes
        wrong_changes += margin * np.sqrt(wrong_changes)
        is_precise = wrong_changes <= (1 - thresholds.RELABEL_PRECISION) * changes
        last_precise_level = np.flatnonzero(is_precise & (changes > 0)).max(initial=-1)
        return int(last_precise_level) + 1


@dataclass(frozen=True)
class UnlikelyClasses:
    """The bound from labels that the judge ranks far down.

    Let F and M be the far and the middle disputes per class. Wrong labels add the same N to both.
    The judge's own errors thin out: F − N ≤ θ (M − N). So N ≥ (F − θM) / (1 − θ).

    θ is ε^(log₁₀ C), where ε limits the judge's error rate, and at least `MIN_THINNING`. The
    zones lie further apart the more classes there are, and a judge at chance proves nothing.

    The bound assumes that wrong labels are no commoner on sure rows than on the rest. So the share
    that it finds in the surest levels is claimed for all rows.

    Attributes:
        classes: C.
        thinning: θ.
    """

    classes: int
    thinning: float

    @classmethod
    def of(cls, overall: Array, classes: int) -> "UnlikelyClasses":
        """Find θ from the tally of all sites.

        At first, ε blames the judge for every dispute. The noise that this proves is taken off ε,
        which lowers θ and so proves more. That is repeated a few times.
        """
        disputed_share = float(disputes(overall).sum() / max(overall.sum(), 1))
        proven_share = 0.0
        for _ in range(_THINNING_STEPS):
            error_rate = max(disputed_share - proven_share, 0)
            thinning = np.clip(error_rate ** math.log10(classes), thresholds.MIN_THINNING, 0.99)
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
        cumulative = counts.cumsum(0)
        rows = cumulative.sum(1)
        far = cumulative[:, FAR]
        middle = cumulative[:, MIDDLE]
        middle_weight = self._middle_weight

        # Scale the wrong labels of the far zone up to all zones. Random ones fall there in
        # proportion to its width. With few classes, one systematic confusion can put them all
        # there, so a minimum share is assumed.
        far_share = max(far_width / (self.classes - 1), _FAR_SHARE)
        scale = 1 / far_share / (1 - self.thinning)
        wrong_rows = scale * (far - middle_weight * middle)
        wrong_rows = wrong_rows.clip(0, disputes(cumulative))

        poisson_variance = far + 1 + middle_weight**2 * (middle + 1)
        # A finite-population correction: the bound is for this table, whose number of wrong labels
        # is fixed. It grows with the share of the table that these levels cover.
        correction = wrong_rows * rows / rows[-1]
        variance = (scale**2 * poisson_variance - correction).clip(min=0)
        lower_bounds = (wrong_rows - z * np.sqrt(variance)) / rows.clip(min=1)
        return max(float(lower_bounds.max()), 0.0)

    def error_limits(self, overall: Array) -> list[ErrorLimit]:
        """Return limits for relabelling all disputes, and only the far ones, from all sites' tally.

        Each counts one more error than was seen, since seeing none does not prove a rate of 0.
        """
        _, _, far_width = zone_widths(self.classes)
        cumulative = overall.cumsum(0)
        rows = cumulative.sum(1).clip(min=1)
        far = cumulative[:, FAR]
        middle = cumulative[:, MIDDLE]

        # The disputes that are not wrong labels are the judge's errors.
        far_wrong_labels = (far - self._middle_weight * middle) / (1 - self.thinning)
        far_wrong_labels = far_wrong_labels.clip(0, far)
        wrong_labels = far_wrong_labels * (self.classes - 1) / max(far_width, 1)
        errors = disputes(cumulative) - wrong_labels
        far_errors = far - far_wrong_labels
        error_rates = (errors.clip(min=0) + 1) / rows
        return [
            ErrorLimit(RUNNER_UP, error_rates, error_rates),
            ErrorLimit(FAR, error_rates, (far_errors + 1) / rows),
        ]


@dataclass(frozen=True)
class CleanerSites:
    """The bound from what the cleaner sites dispute on equally sure rows.

    Their disputes include their own wrong labels, so they overstate the judge's errors. What a site
    has beyond that is noise, or another rule of labelling:

        wrong labels ≥ disputes − errors − a margin for sampling

    Unlike `UnlikelyClasses`, this claims nothing for the levels that it has not counted.

    Attributes:
        errors: Cumulative, a high estimate of the number of the judge's errors at this site.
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
        """Estimate the judge's errors at this site, from the cleaner sites' rate at each level.

        Args:
            counts: This site's tally.
            reference: The tally of the cleaner sites, without this one.
            levels: n, the level of each row in ``counts``.
            allowances: n, the entry of `mix_allowances` for each row's predicted class.
        """
        reference_rows = reference.sum(1)
        reference_disputes = disputes(reference)
        rates = (reference_disputes / reference_rows.clip(min=1))[levels]
        # An allowance multiplies the odds of an error. This is the factor on its probability.
        factors = allowances / (1 + (allowances - 1) * rates)
        has_reference = reference_rows > 0
        weights = np.bincount(levels, factors, LEVELS) / reference_rows.clip(min=1) * has_reference

        # At a level with nothing to compare with, the judge is blamed for every dispute.
        errors = np.where(has_reference, weights * reference_disputes, disputes(counts))
        rows = counts.sum(1)
        return cls(
            errors=errors.cumsum(),
            variances=(weights**2 * reference_disputes).cumsum(),
            row_weights=(weights * rows).cumsum() / rows.cumsum().clip(min=1),
        )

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
        other_labels: C, the counts of labels at all other sites.
    """

    def odds_against(counts: Array) -> Array:
        return np.asarray((counts.sum() - counts + 1) / (counts + 1))

    ratios = odds_against(site_labels) / odds_against(other_labels)
    return np.asarray(thresholds.SITE_ALLOWANCE * ratios.clip(min=1))


def cleaner_rows(zones: Labels, disputed_share: float) -> Mask:
    """Mark the rows that a site adds to the reference of the cleaner sites.

    A site is split into its even and its odd rows. Each half is added if the *other* half has no
    more than the usual share of disputes. Choosing by the very rows that are added would make the
    reference look too clean.

    Args:
        zones: n, the zone of each of the site's rows.
        disputed_share: The share of disputes over all sites.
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

    A row must lie in the levels and zones that a limit shows to be precise as a whole, and its own
    change must be probable too. There are two ways to pass:

    - Its confidence is at least `RELABEL_PRECISION`, and its level is precise with a margin of
      `RELABEL_MARGIN` standard deviations.
    - Its confidence is at least `RELABEL_ABOVE`, and its level is precise without a margin.

    Args:
        limits: The limits on the judge's errors that apply at this site.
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
        is_in_zone = zones >= limit.zone
        is_safe[is_in_zone & (with_margin | without_margin)] = True
    return is_safe


def dispute_ceiling(counts: Array, kappa: float) -> float | None:
    """Return Wilson's upper bound on a tally's share of disputes, if the labels look nearly clean.

    Mistakes that the judge has learned are not disputed, so this bounds only those it can see.

    Returns:
        None unless the bound is under `FEW_DISPUTES`, and Cohen's ``kappa`` at least `MIN_KAPPA`.
    """
    rows = float(counts.sum())
    disputed = float(disputes(counts).sum())
    if not rows or kappa < thresholds.MIN_KAPPA:
        return None
    z = NormalDist().inv_cdf(thresholds.CONFIDENCE)
    spread = z * math.sqrt(disputed * (1 - disputed / rows) + z**2 / 4)
    upper = (disputed + z**2 / 2 + spread) / (rows + z**2)
    return upper if upper < thresholds.FEW_DISPUTES else None


def cohens_kappa(agreed: float, predicted_counts: Array, label_counts: Array) -> float:
    """Return how far judge and labels agree beyond chance: 0 at chance, and 1 at best."""
    rows = max(float(label_counts.sum()), 1)
    by_chance = float(predicted_counts @ label_counts) / rows**2
    return (agreed / rows - by_chance) / max(1 - by_chance, 1e-9)
