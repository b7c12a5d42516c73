"""Stage 3, noise: the totals over all sites, from which each site draws its own conclusions.

They take two exchanges. `JudgedSite` computes each site's term of the sums:

    survey     = Σ site.survey(...)        how well each β fits, and how sure the judge is
    summary    = Summary.of(survey, ...)   chooses β, and cuts sureness into levels
    tallies    = Σ site.tallies(summary)   counts the disputes by level and zone
    assessment = Assessment(summary, tallies, site_count)
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Self

import numpy as np

from fedsift.auditing.stages import bounds, noise, thresholds
from fedsift.auditing.stages.bounds import LEVELS, ZONES, NoiseBound
from fedsift.core.arrays import Array
from fedsift.core.result_fields import NON_NEGATIVE, Shape

SURENESS_EDGES = 2 ** np.arange(-12, 8, 1 / 12)
"""The edges of the fine histogram of `Scores.sureness`, from which the levels are cut."""


@dataclass(frozen=True)
class Survey:
    """The likelihood of each sharpness β, and counts of rows by sureness, prediction and label.

    Attributes:
        log_likelihoods: Of the labels, at each of `noise.SHARPNESSES`.
        wrong_rows: The expected number of wrong labels at each of those.
        sureness: The number of rows in each bin of `SURENESS_EDGES`.
        predicted: The number of rows for which the judge predicts each class.
        labels: The number of rows with each label.
        agreed: The number of rows whose label is the predicted class.
        pairs: The expected number of rows by true class, then label, under the shared noise model.
            This is the first E-step for its matrix.
    """

    log_likelihoods: Annotated[Array, Shape(len(noise.SHARPNESSES))]
    wrong_rows: Annotated[Array, Shape(len(noise.SHARPNESSES)), NON_NEGATIVE]
    sureness: Annotated[Array, Shape(len(SURENESS_EDGES) + 1), NON_NEGATIVE]
    predicted: Annotated[Array, Shape("classes"), NON_NEGATIVE]
    labels: Annotated[Array, Shape("classes"), NON_NEGATIVE]
    agreed: Annotated[Array, Shape(1), NON_NEGATIVE]
    pairs: Annotated[Array, Shape("classes", "classes"), NON_NEGATIVE]


@dataclass(frozen=True)
class Summary:
    """What the server derives from the summed `Survey`, and sends to every site.

    Attributes:
        label_shares: C, the share of each label over all sites, smoothed so that all are above 0.
        label_counts: C, the number of surveyed rows with each label.
        sharpness: β, as its posterior mean.
        wrong_share: The expected share of wrong labels, under the sites' own noise models.
        learned: Whether the judge has learned anything: whether its scores beat chance.
        level_edges: The rising values of sureness that cut all rows into `LEVELS` equal parts.
        found: C, marks the classes that the judge recognises: see `bounds.recognised_classes`.
        disputed_share: The share of all labels that the judge disputes.
        kappa: Cohen's κ between the judge and the labels.
        pairs: C × C, the summed `Survey.pairs`.
    """

    label_shares: Array
    label_counts: Array
    sharpness: float
    wrong_share: float
    learned: bool
    level_edges: Array
    found: Array
    disputed_share: float
    kappa: float
    pairs: Array

    @classmethod
    def of(cls, survey: Survey, label_shares: Array) -> Self:
        """Summarise the sum of all sites' surveys."""
        row_count = max(float(survey.labels.sum()), 1)
        sampled_row_count = max(float(survey.pairs.sum()), 1)
        agreed = float(survey.agreed[0])
        sharpness_weights = noise.sharpness_posterior(survey.log_likelihoods)

        quantile_rows = row_count * np.arange(1, LEVELS) / LEVELS
        quantile_bins = survey.sureness.cumsum().searchsorted(quantile_rows)
        upper_edges = np.append(SURENESS_EDGES, np.inf)
        return cls(
            label_shares=label_shares,
            label_counts=survey.labels,
            sharpness=float(sharpness_weights @ noise.SHARPNESSES),
            wrong_share=float(sharpness_weights @ survey.wrong_rows / sampled_row_count),
            learned=noise.beats_chance(survey.log_likelihoods),
            level_edges=upper_edges[quantile_bins.clip(max=len(SURENESS_EDGES))],
            found=bounds.recognised_classes(survey.predicted, survey.labels),
            disputed_share=1 - agreed / row_count,
            kappa=bounds.cohens_kappa(agreed, survey.predicted, survey.labels),
            pairs=survey.pairs.astype(np.float32),
        )


@dataclass(frozen=True)
class Tallies:
    """Counts of rows by the judge's sureness and their label's rank, and by probable class.

    Attributes:
        overall: The tally at the levels of `Summary.level_edges`, which all sites share.
        within_sites: The tally where each site cuts its own rows into equal levels. Every level
            then holds the same mix of sites, so an easy site's noise is not spread over a hard one.
        reference: The part of ``overall`` that comes from the cleaner sites.
        expected_errors: The number of errors that the judge expects of itself, at the usual β.
        claimed_rows: The number of rows to which a bound on the share of wrong labels applies.
        pairs: As in `Survey`, after one more step of EM.
    """

    overall: Annotated[Array, Shape(LEVELS, ZONES), NON_NEGATIVE]
    within_sites: Annotated[Array, Shape(LEVELS, ZONES), NON_NEGATIVE]
    reference: Annotated[Array, Shape(LEVELS, ZONES), NON_NEGATIVE]
    expected_errors: Annotated[Array, Shape(1), NON_NEGATIVE]
    claimed_rows: Annotated[Array, Shape(1), NON_NEGATIVE]
    pairs: Annotated[Array, Shape("classes", "classes"), NON_NEGATIVE]


@dataclass(frozen=True)
class Assessment:
    """The results of both exchanges, and what follows from them for all sites together."""

    summary: Summary
    tallies: Tallies
    site_count: int

    @cached_property
    def unlikely_classes(self) -> bounds.UnlikelyClasses:
        """The bound from labels that the judge ranks far down, fitted to all sites' rows."""
        return bounds.UnlikelyClasses.of(self.tallies.within_sites, len(self.summary.label_shares))

    @cached_property
    def proven_share(self) -> float:
        """A lower bound on the share of wrong labels over all sites."""
        if not self.summary.learned:
            return 0.0
        z = bounds.critical_value(claims=1)
        return self.unlikely_classes.wrong_share(self.tallies.within_sites, z)

    @property
    def trust(self) -> float:
        """The weight, from 0 to 1, of the shared noise model against each site's own.

        People err mostly on ambiguous rows. The sites' own models mistake such errors for a blurred
        judge, and so find too little noise. The sign of this is that the scores fall into clear
        clusters, and yet many labels disagree: the shared model finds more wrong labels than the
        judge expects errors of itself.

        The trust is then the share of the shared model's noise that the sites' own models miss. It
        fades to 0 where the excess is so small that overlapping classes could explain it.
        """
        shared_noise = noise.wrong_share(self.tallies.pairs)
        row_count = max(float(self.tallies.pairs.sum()), 1)
        expected_error_rate = float(self.tallies.expected_errors[0]) / row_count
        excess = shared_noise - expected_error_rate
        if excess <= 0:
            return 0.0
        other_classes = max(int(np.count_nonzero(self.summary.label_counts)) - 1, 1)
        excess_from_overlap = expected_error_rate * thresholds.OVERLAP_ALLOWANCE / other_classes
        missed_share = max(1 - self.summary.wrong_share / shared_noise, 0.0)
        return missed_share * excess / max(excess, excess_from_overlap)

    def overall_bound(self, cross_validated: bool) -> NoiseBound:
        """Return what can be claimed of all sites' labels together.

        Args:
            cross_validated: Whether each row was scored without its label. A judge that may have
                memorised the labels gives no ceiling, however few it disputes.
        """
        ceiling = None
        if cross_validated:
            ceiling = bounds.dispute_ceiling(self.tallies.overall, self.summary.kappa)
        return NoiseBound(self.proven_share * float(self.tallies.claimed_rows[0]), ceiling)


def smoothed_shares(counts: Array) -> Array:
    """Return the shares of C counts, with half a row added to each so that none is 0."""
    return noise.normalised(counts + 0.5)
