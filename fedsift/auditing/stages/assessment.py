"""Stage 3 over any number of sites: two sums, and then each site's own conclusions.

    survey      = Σ site.survey(...)           the likelihood of β, and how sure the judge is
    tallies     = Σ site.tallies(survey)       the disputes, by level and zone
    findings    = site.findings(assessment)    probabilities, bounds and relabels

`assess_alone` does the same for one site that may send nothing.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Self

import numpy as np

from fedsift.auditing.stages import bounds, noise, thresholds
from fedsift.auditing.stages.bounds import AGREED, LEVELS, ZONES
from fedsift.auditing.stages.sampling import NoiseBound
from fedsift.auditing.stages.scores import Scores
from fedsift.core.evidence import NO_LABEL, Evidence, Labels
from fedsift.core.site import Groups
from fedsift.core.task import NON_NEGATIVE, Shape
from fedsift.core.tensors import Array

_SURENESS_EDGES = 2 ** np.arange(-12, 8, 1 / 12)  # of the histogram from which levels are cut
_UNUSED_LABEL = 0.01  # how likely a wrong label is one that the site never uses, beside one it does

# Limits of time, on the rows to which the noise model is fitted.
_SURVEY_ROWS = 20_000  # over all sites
_SURVEY_VALUES = 1_000_000  # rows × classes
_SITE_ROWS = 5000


@dataclass(frozen=True)
class Survey:
    """The likelihood of each β; its rows by sureness, prediction, label and probable class.

    Attributes:
        log_likelihoods: From `noise.Profile`, and so is ``wrong_rows``.
        sureness: A histogram of the rows.
        predicted: The rows by the judge's class.
        labels: The rows by their label.
        agreed: The rows on which the two are the same.
        pairs: The expected rows by true class and label, under the shared noise model.
    """

    log_likelihoods: Annotated[Array, Shape(len(noise.SHARPNESSES))]
    wrong_rows: Annotated[Array, Shape(len(noise.SHARPNESSES)), NON_NEGATIVE]
    sureness: Annotated[Array, Shape(len(_SURENESS_EDGES) + 1), NON_NEGATIVE]
    predicted: Annotated[Array, Shape("classes"), NON_NEGATIVE]
    labels: Annotated[Array, Shape("classes"), NON_NEGATIVE]
    agreed: Annotated[Array, Shape(1), NON_NEGATIVE]
    pairs: Annotated[Array, Shape("classes", "classes"), NON_NEGATIVE]


@dataclass(frozen=True)
class Tallies:
    """Its rows counted by 8 levels of sureness and their label's rank; by probable class again.

    Attributes:
        overall: The tally at the levels that all sites share.
        within_sites: The tally at each site's own levels, so that every level has all sites.
        reference: The part of ``overall`` from the cleaner sites.
        expected_errors: The judge's own, by the shared noise model.
        claimed_rows: How many rows a bound on the share of wrong labels speaks for.
        pairs: As in `Survey`, after one more step of EM.
    """

    overall: Annotated[Array, Shape(LEVELS, ZONES), NON_NEGATIVE]
    within_sites: Annotated[Array, Shape(LEVELS, ZONES), NON_NEGATIVE]
    reference: Annotated[Array, Shape(LEVELS, ZONES), NON_NEGATIVE]
    expected_errors: Annotated[Array, Shape(1), NON_NEGATIVE]
    claimed_rows: Annotated[Array, Shape(1), NON_NEGATIVE]
    pairs: Annotated[Array, Shape("classes", "classes"), NON_NEGATIVE]


@dataclass(frozen=True)
class Summary:
    """What all sites are told of the total `Survey`.

    Attributes:
        label_shares: C, none of which is 0.
        label_counts: C, of the rows that were surveyed.
        sharpness: β.
        wrong_share: The share of wrong labels at that β, by the sites' own noise matrices.
        learned: Whether the scores beat chance.
        level_edges: The sureness at which each level ends, rising.
        found: C, from `bounds.found_classes`.
        disputed_share: Of all labels.
        kappa: Cohen's κ between the judge and the labels.
        pairs: C × C, after the first E-step for the shared matrix.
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
        rows = max(float(survey.labels.sum()), 1)
        agreed = float(survey.agreed[0])
        chances = noise.sharpness_chances(survey.log_likelihoods)
        bins = survey.sureness.cumsum().searchsorted(rows * np.arange(1, LEVELS) / LEVELS)
        return cls(
            label_shares=label_shares,
            label_counts=survey.labels,
            sharpness=float(chances @ noise.SHARPNESSES),
            wrong_share=float(chances @ survey.wrong_rows / max(float(survey.pairs.sum()), 1)),
            learned=noise.beats_chance(survey.log_likelihoods),
            level_edges=np.append(_SURENESS_EDGES, np.inf)[bins.clip(max=len(_SURENESS_EDGES))],
            found=bounds.found_classes(survey.predicted, survey.labels),
            disputed_share=1 - agreed / rows,
            kappa=bounds.cohens_kappa(agreed, survey.predicted, survey.labels),
            pairs=survey.pairs.astype(np.float32),
        )


@dataclass(frozen=True)
class Assessment:
    """All that the sites know together, from which each draws its own conclusions."""

    summary: Summary
    tallies: Tallies
    site_count: int

    @cached_property
    def unlikely_classes(self) -> bounds.UnlikelyClasses:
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
        """How far the judge is taken at its word, from 0 to 1.

        People err mostly on ambiguous rows, which the likelihood puts down to a blurred judge. That
        is implausible where the scores fall into clear clusters, and yet many labels disagree. Then
        the trust is the part of the shared matrix's noise that the sites' own have explained away.
        It fades as that noise falls to what overlapping classes could explain.
        """
        shared_noise = noise.wrong_share(self.tallies.pairs)
        rows = max(float(self.tallies.pairs.sum()), 1)
        expected_errors = float(self.tallies.expected_errors[0]) / rows
        other_classes = max(int(np.count_nonzero(self.summary.label_counts)) - 1, 1)
        excess = shared_noise - expected_errors
        if excess <= 0:
            return 0.0
        allowance = expected_errors * thresholds.OVERLAP_ALLOWANCE / other_classes
        explained_away = max(1 - self.summary.wrong_share / shared_noise, 0.0)
        return explained_away * excess / max(excess, allowance)

    def overall_bound(self, cross_validated: bool) -> NoiseBound:
        """Return what can be claimed of all sites' labels together."""
        ceiling = None
        if cross_validated:
            ceiling = bounds.few_disputes(self.tallies.overall, self.summary.kappa)
        return NoiseBound(self.proven_share * float(self.tallies.claimed_rows[0]), ceiling)


@dataclass(frozen=True)
class Probabilities:
    """What the noise model says of some rows. Each is n × C.

    Attributes:
        prior: The probabilities of the true class, without the row's label.
        likelihoods: Those of the row's evidence, were it of each class. A model trains on these.
        posterior: The probabilities of the true class, given the evidence.
    """

    prior: Array
    likelihoods: Array
    posterior: Array


@dataclass(frozen=True)
class Findings:
    """What can be claimed of one site's single labels.

    Attributes:
        wrong_share: A lower bound on the share that is wrong, of `JudgedSite.distinct_rows`.
        ceiling: From `bounds.few_disputes`.
        is_noisier: Whether it clearly has more wrong labels than the cleaner sites.
        relabels: n, the class to which each row may be changed unseen, or ``NO_LABEL``.
        kappa: Cohen's κ between the judge and its labels.
    """

    wrong_share: float
    ceiling: float | None
    is_noisier: bool
    relabels: Labels
    kappa: float


@dataclass(frozen=True)
class JudgedSite:
    """One site's scores and labels.

    Attributes:
        scores: Of n rows.
        labels: n, with ``NO_LABEL`` for a row that says nothing about the noise.
        summed_rows: How many of the first rows take part in the sums, and in the noise models.
        groups: The rows that belong together. The judge errs on them together, so only one of
            each is tallied.
        errs_among_held: Whether wrong labels are expected among the classes that the site uses,
            and not among all. Else a small site's noise can pass for a blurred judge.
    """

    scores: Scores
    labels: Labels
    summed_rows: int
    groups: Groups | None = None
    errs_among_held: bool = False

    @cached_property
    def distinct_rows(self) -> Labels:
        """The places of the labelled rows, without those that are a copy of another."""
        if self.groups and self.groups.copies:
            return self._tallied
        return np.flatnonzero(self.labels != NO_LABEL)

    def survey(self, label_shares: Array, total_rows: int) -> Survey:
        """``total_rows`` is the number of all sites' labels. Of many, a sample is fitted."""
        classes = len(label_shares)
        rows = self._summed(self.distinct_rows)
        scores = self.scores[rows]
        labels = self.labels[rows]
        predicted = scores.predicted()
        bins = _SURENESS_EDGES.searchsorted(self._sureness[rows])

        share = min(_SURVEY_ROWS, _SURVEY_VALUES // classes) / max(total_rows, 1)
        sample = _sample(len(rows), math.ceil(share * len(rows)))
        profile = noise.profile(scores[sample], labels[sample], label_shares, self._usual_redraws)
        shared = noise.shared_model(scores, label_shares, None)
        return Survey(
            log_likelihoods=profile.log_likelihoods,
            wrong_rows=profile.wrong_rows,
            sureness=np.bincount(bins, minlength=len(_SURENESS_EDGES) + 1),
            predicted=np.bincount(predicted, minlength=classes),
            labels=np.bincount(labels, minlength=classes),
            agreed=np.array([(predicted == labels).sum()]),
            pairs=shared.pair_counts(scores[sample], labels[sample]),
        )

    def tallies(self, summary: Summary) -> Tallies:
        levels, zones = self._cells(summary)
        tallied = self._summed(self._tallied)
        places = (-self._sureness[tallied]).argsort(kind="stable").argsort()
        own_levels = ((places + 0.5) * LEVELS / max(len(tallied), 1)).astype(int)

        rows = self._summed(self.distinct_rows)
        shared = noise.shared_model(self.scores, summary.label_shares, summary.pairs)
        return Tallies(
            overall=bounds.tally(levels[tallied], zones[tallied]),
            within_sites=bounds.tally(own_levels, zones[tallied]),
            reference=self._part_of_reference(summary, levels, zones),
            expected_errors=np.array([(1 - shared.prior(self.scores[rows]).max(1)).sum()]),
            claimed_rows=np.array([len(self.distinct_rows)]),
            pairs=shared.pair_counts(self.scores[rows], self.labels[rows]),
        )

    def own_noise_model(self, summary: Summary) -> noise.NoiseModel:
        """Fit the site's own mix of classes and noise matrix."""
        rows = self._summed(self.distinct_rows)
        rows = rows[_sample(len(rows), _SITE_ROWS)]
        return noise.fit_site(
            self.scores[rows],
            self.labels[rows],
            summary.label_shares,
            summary.sharpness,
            self._usual_redraws,
        )

    def noise_models(self, assessment: Assessment) -> tuple[noise.NoiseModel, noise.NoiseModel]:
        """Return the site's own, and the one that all sites share."""
        summary = assessment.summary
        shared = noise.shared_model(self.scores, summary.label_shares, assessment.tallies.pairs)
        return self.own_noise_model(summary), shared

    def probabilities(self, assessment: Assessment, evidence: Evidence) -> Probabilities:
        """Weigh the site's own noise model and the shared one, for all n rows."""
        own, shared = self.noise_models(assessment)
        priors = own.prior(self.scores), shared.prior(self.scores)
        likelihoods = own.likelihoods(evidence), shared.likelihoods(evidence)
        own_posterior, shared_posterior = map(noise.posterior, priors, likelihoods)

        trust = assessment.trust
        ranking_weight = max(trust, thresholds.LEAST_SHARED_WEIGHT)
        return Probabilities(
            prior=_between(*priors, trust),
            likelihoods=_between(*likelihoods, trust),
            posterior=_between(own_posterior, shared_posterior, ranking_weight),
        )

    def findings(self, assessment: Assessment, probabilities: Probabilities) -> Findings:
        """Apply both bounds to all of this site's single labels."""
        summary = assessment.summary
        rows = self._tallied
        levels, zones = self._cells(summary)
        counts = bounds.tally(levels[rows], zones[rows])
        predicted = self.scores.predicted()
        class_counts = self._by_class(predicted[rows]), self._by_class(self.labels[rows])
        kappa = bounds.cohens_kappa(counts[:, AGREED].sum(), *class_counts)
        if not summary.learned:
            return Findings(0.0, None, False, np.full(len(self.labels), NO_LABEL), kappa)

        # The totals include this site, so its own part is taken out.
        reference = assessment.tallies.reference - self._part_of_reference(summary, levels, zones)
        site_labels = self._by_class(self.labels[self._summed(self.distinct_rows)])
        other_labels = (summary.label_counts - site_labels).clip(min=0)
        allowances = bounds.mix_allowances(site_labels, other_labels)[predicted[rows]]
        cleaner_sites = bounds.CleanerSites.compare(
            counts, reference.clip(min=0), levels[rows], allowances
        )
        z = bounds.critical_value(assessment.site_count)
        by_sites = cleaner_sites.wrong_share(counts, z)
        by_classes = assessment.unlikely_classes.wrong_share(counts, z)

        limits = []
        if by_sites:
            limits.append(cleaner_sites.error_limit(counts))
        if by_classes or assessment.proven_share:
            limits += assessment.unlikely_classes.error_limits(assessment.tallies.overall)
        posterior = noise.posterior(probabilities.prior, probabilities.likelihoods)
        confidence = posterior[np.arange(len(predicted)), predicted]
        share_of_rows = site_labels.sum() / max(summary.label_counts.sum(), 1)
        is_safe = bounds.safe_to_relabel(limits, counts, levels, zones, confidence, share_of_rows)
        relabels = np.where(is_safe & (self.labels != NO_LABEL), predicted, NO_LABEL)

        ceiling = bounds.few_disputes(counts, kappa) if self.scores.cross_validated else None
        return Findings(max(by_sites, by_classes), ceiling, by_sites > 0, relabels, kappa)

    def _cells(self, summary: Summary) -> tuple[Labels, Labels]:
        """Return the level and the zone of all n rows. A row without a label has no true zone."""
        levels = LEVELS - 1 - summary.level_edges.searchsorted(self._sureness)
        ranks = self.scores.ranks(self.labels)
        return levels, bounds.zones_of(ranks, self.labels, summary.found)

    def _part_of_reference(self, summary: Summary, levels: Labels, zones: Labels) -> Array:
        rows = self._summed(self._tallied)
        rows = rows[bounds.cleaner_rows(zones[rows], summary.disputed_share)]
        return bounds.tally(levels[rows], zones[rows])

    def _by_class(self, labels: Labels) -> Array:
        return np.bincount(labels, minlength=self.scores.values.shape[1])

    def _summed(self, rows: Labels) -> Labels:
        return rows[rows < self.summed_rows]

    @cached_property
    def _usual_redraws(self) -> Array | None:
        if not self.errs_among_held:
            return None
        is_held = self._by_class(self.labels[self._summed(self.distinct_rows)]) > 0
        return noise.normalised(is_held + _UNUSED_LABEL)

    @cached_property
    def _tallied(self) -> Labels:
        is_first = self.groups.leading if self.groups else True
        return np.flatnonzero((self.labels != NO_LABEL) & is_first)

    @cached_property
    def _sureness(self) -> Array:
        return self.scores.sureness()


def assess_alone(site: JudgedSite, label_shares: Array) -> Assessment:
    """Assess a site by its own rows."""
    survey = site.survey(label_shares, int((site.labels != NO_LABEL).sum()))
    summary = Summary.of(survey, label_shares)
    return Assessment(summary, site.tallies(summary), site_count=1)


def smoothed_shares(counts: Array) -> Array:
    """Return the shares of C counts, with half a row added to each so that none is 0."""
    return noise.normalised(counts + 0.5)


def _sample(rows: int, count: int) -> Labels:
    """Return the places of up to ``count`` rows, which are the same whenever it is asked."""
    if count >= rows:
        return np.arange(rows)
    return np.sort(np.random.default_rng(0).permutation(rows)[:count])


def _between(first: Array, second: Array, weight: float) -> Array:
    return np.asarray((1 - weight) * first + weight * second)
