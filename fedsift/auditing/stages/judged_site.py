"""Stage 3, noise: one site's part, which applies `noise` and `bounds` to its scores and labels.

`JudgedSite.survey` and `JudgedSite.tallies` give the site's terms of the two sums in `assessment`.
With the totals, `JudgedSite.probabilities` says how probable each class is for each row, and
`JudgedSite.findings` says what is proven.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedsift.auditing.stages import bounds, noise, thresholds
from fedsift.auditing.stages.assessment import SURENESS_EDGES, Assessment, Summary, Survey, Tallies
from fedsift.auditing.stages.bounds import AGREED, LEVELS
from fedsift.auditing.stages.scores import Scores
from fedsift.core.arrays import Array
from fedsift.core.evidence import NO_LABEL, Evidence, Labels
from fedsift.core.site import Groups

# How likely a wrong label is to be a class that the site never uses, relative to one that it uses.
_UNUSED_LABEL_WEIGHT = 0.01

# To save time, noise models are fitted to a sample of the rows.
_MAX_SURVEY_ROWS = 20_000  # over all sites
_MAX_SURVEY_SCORES = 1_000_000  # rows × classes, over all sites
_MAX_SITE_MODEL_ROWS = 5000


@dataclass(frozen=True)
class Probabilities:
    """What the noise models say of n rows.

    Attributes:
        prior: n × C, the probabilities of the true class, without the row's label.
        likelihoods: n × C, the probability of the row's evidence if it were of each class. A model
            trains on these.
        posterior: n × C, the probabilities of the true class, given the evidence.
    """

    prior: Array
    likelihoods: Array
    posterior: Array


@dataclass(frozen=True)
class Findings:
    """What can be claimed of one site's single labels.

    Attributes:
        wrong_share: A lower bound on the share of `JudgedSite.distinct_rows` with a wrong label.
        ceiling: An upper bound on the share that is disputed: see `bounds.dispute_ceiling`.
        is_noisier: Whether the site clearly has more wrong labels than the cleaner sites.
        relabels: n, the class to which each row may be changed without a review, or ``NO_LABEL``.
        kappa: Cohen's κ between the judge and the site's labels.
    """

    wrong_share: float
    ceiling: float | None
    is_noisier: bool
    relabels: Labels
    kappa: float


@dataclass(frozen=True)
class JudgedSite:
    """One site's n rows, as the judge's scores and the given labels.

    Attributes:
        scores: The judge's n × C class scores.
        labels: n, with ``NO_LABEL`` for a row that says nothing about the noise.
        summed_rows: How many of the first rows enter the sums and fit the noise models. The others
            are held out, but are judged too.
        groups: The rows that belong together, such as one patient's. The judge errs on them
            together, so only the first of each group is tallied.
        errs_within_site_classes: Whether wrong labels are expected to be classes that the site
            uses, and not any class. Without this, a small site's noise can pass for an uncertain
            judge.
    """

    scores: Scores
    labels: Labels
    summed_rows: int
    groups: Groups | None = None
    errs_within_site_classes: bool = False

    @cached_property
    def distinct_rows(self) -> Labels:
        """The indices of the labelled rows, without those that are a copy of another."""
        if self.groups and self.groups.copies:
            return self._independent_rows
        return np.flatnonzero(self.labels != NO_LABEL)

    def survey(self, label_shares: Array, total_rows: int) -> Survey:
        """Return this site's term of the first sum.

        Args:
            label_shares: C, the share of each label over all sites.
            total_rows: The number of all sites' labels. If they are many, every site fits the noise
                models to the same fraction of its rows.
        """
        classes = len(label_shares)
        rows = self._without_held_out(self.distinct_rows)
        scores = self.scores[rows]
        labels = self.labels[rows]
        predicted = scores.predicted()
        sureness_bins = SURENESS_EDGES.searchsorted(self._sureness[rows])

        fraction = min(_MAX_SURVEY_ROWS, _MAX_SURVEY_SCORES // classes) / max(total_rows, 1)
        sample = _fixed_sample(len(rows), math.ceil(fraction * len(rows)))
        profile = noise.profile_sharpness(
            scores[sample], labels[sample], label_shares, self._usual_redraws
        )
        shared_model = noise.shared_model(scores, label_shares, None)
        return Survey(
            log_likelihoods=profile.log_likelihoods,
            wrong_rows=profile.wrong_rows,
            sureness=np.bincount(sureness_bins, minlength=len(SURENESS_EDGES) + 1),
            predicted=np.bincount(predicted, minlength=classes),
            labels=np.bincount(labels, minlength=classes),
            agreed=np.array([(predicted == labels).sum()]),
            pairs=shared_model.pair_counts(scores[sample], labels[sample]),
        )

    def tallies(self, summary: Summary) -> Tallies:
        """Return this site's term of the second sum."""
        levels, zones = self._levels_and_zones(summary)
        tallied = self._without_held_out(self._independent_rows)
        sureness_ranks = (-self._sureness[tallied]).argsort(kind="stable").argsort()
        site_levels = ((sureness_ranks + 0.5) * LEVELS / max(len(tallied), 1)).astype(int)

        rows = self._without_held_out(self.distinct_rows)
        shared_model = noise.shared_model(self.scores, summary.label_shares, summary.pairs)
        error_probabilities = 1 - shared_model.prior(self.scores[rows]).max(1)
        return Tallies(
            overall=bounds.tally(levels[tallied], zones[tallied]),
            within_sites=bounds.tally(site_levels, zones[tallied]),
            reference=self._reference_tally(summary, levels, zones),
            expected_errors=np.array([error_probabilities.sum()]),
            claimed_rows=np.array([len(self.distinct_rows)]),
            pairs=shared_model.pair_counts(self.scores[rows], self.labels[rows]),
        )

    def site_noise_model(self, summary: Summary) -> noise.NoiseModel:
        """Fit the site's own mix of classes and noise matrix, at the β that all sites chose."""
        rows = self._without_held_out(self.distinct_rows)
        rows = rows[_fixed_sample(len(rows), _MAX_SITE_MODEL_ROWS)]
        return noise.fit_site(
            self.scores[rows],
            self.labels[rows],
            summary.label_shares,
            summary.sharpness,
            self._usual_redraws,
        )

    def probabilities(self, assessment: Assessment, evidence: Evidence) -> Probabilities:
        """Return the probabilities of all n rows, mixing two noise models by `Assessment.trust`."""
        summary = assessment.summary
        site_model = self.site_noise_model(summary)
        site_prior = site_model.prior(self.scores)
        site_likelihoods = site_model.likelihoods(evidence)
        site_posterior = noise.posterior(site_prior, site_likelihoods)

        pairs = assessment.tallies.pairs
        shared_model = noise.shared_model(self.scores, summary.label_shares, pairs)
        shared_prior = shared_model.prior(self.scores)
        shared_likelihoods = shared_model.likelihoods(evidence)
        shared_posterior = noise.posterior(shared_prior, shared_likelihoods)

        trust = assessment.trust
        ranking_weight = max(trust, thresholds.MIN_SHARED_WEIGHT)
        return Probabilities(
            prior=_interpolate(site_prior, shared_prior, trust),
            likelihoods=_interpolate(site_likelihoods, shared_likelihoods, trust),
            posterior=_interpolate(site_posterior, shared_posterior, ranking_weight),
        )

    def findings(self, assessment: Assessment, probabilities: Probabilities) -> Findings:
        """Apply both bounds to all of this site's single labels, and choose the safe relabels."""
        summary = assessment.summary
        rows = self._independent_rows
        levels, zones = self._levels_and_zones(summary)
        counts = bounds.tally(levels[rows], zones[rows])
        predicted = self.scores.predicted()
        kappa = bounds.cohens_kappa(
            agreed=counts[:, AGREED].sum(),
            predicted_counts=self._count_by_class(predicted[rows]),
            label_counts=self._count_by_class(self.labels[rows]),
        )
        if not summary.learned:
            no_relabels = np.full(len(self.labels), NO_LABEL)
            return Findings(0.0, ceiling=None, is_noisier=False, relabels=no_relabels, kappa=kappa)

        # The two lower bounds on the share of wrong labels.
        cleaner_sites = self._compare_with_cleaner_sites(
            assessment, counts, levels, zones, predicted
        )
        z = bounds.critical_value(assessment.site_count)
        proven_by_sites = cleaner_sites.wrong_share(counts, z)
        proven_by_classes = assessment.unlikely_classes.wrong_share(counts, z)

        # Only a bound that has proven some noise can justify relabels.
        limits = []
        if proven_by_sites:
            limits.append(cleaner_sites.error_limit(counts))
        if proven_by_classes or assessment.proven_share:
            limits += assessment.unlikely_classes.error_limits(assessment.tallies.overall)
        # `probabilities.posterior` is for ranking: it includes the shared model even at no trust.
        posterior = noise.posterior(probabilities.prior, probabilities.likelihoods)
        confidence = posterior[np.arange(len(predicted)), predicted]
        share_of_rows = self._label_counts.sum() / max(summary.label_counts.sum(), 1)
        is_safe = bounds.safe_to_relabel(limits, counts, levels, zones, confidence, share_of_rows)

        return Findings(
            wrong_share=max(proven_by_sites, proven_by_classes),
            ceiling=bounds.dispute_ceiling(counts, kappa) if self.scores.cross_validated else None,
            is_noisier=proven_by_sites > 0,
            relabels=np.where(is_safe & (self.labels != NO_LABEL), predicted, NO_LABEL),
            kappa=kappa,
        )

    def _compare_with_cleaner_sites(
        self,
        assessment: Assessment,
        counts: Array,
        levels: Labels,
        zones: Labels,
        predicted: Labels,
    ) -> bounds.CleanerSites:
        """Compare this site's tally, ``counts``, with that of the cleaner sites.

        ``levels``, ``zones`` and ``predicted`` cover all n rows, also those that are not tallied.
        """
        summary = assessment.summary
        rows = self._independent_rows
        # The totals include this site, so its own part is taken out.
        reference = assessment.tallies.reference - self._reference_tally(summary, levels, zones)
        other_label_counts = (summary.label_counts - self._label_counts).clip(min=0)
        allowances = bounds.mix_allowances(self._label_counts, other_label_counts)
        return bounds.CleanerSites.compare(
            counts, reference.clip(min=0), levels[rows], allowances[predicted[rows]]
        )

    def _levels_and_zones(self, summary: Summary) -> tuple[Labels, Labels]:
        """Return the level and the zone of all n rows. An unlabelled row's zone is arbitrary."""
        levels = LEVELS - 1 - summary.level_edges.searchsorted(self._sureness)
        ranks = self.scores.ranks(self.labels)
        return levels, bounds.zones_of(ranks, self.labels, recognised=summary.found)

    def _reference_tally(self, summary: Summary, levels: Labels, zones: Labels) -> Array:
        """Return what this site adds to the tally of the cleaner sites, which may be nothing."""
        rows = self._without_held_out(self._independent_rows)
        rows = rows[bounds.cleaner_rows(zones[rows], summary.disputed_share)]
        return bounds.tally(levels[rows], zones[rows])

    def _count_by_class(self, labels: Labels) -> Array:
        return np.bincount(labels, minlength=self.scores.values.shape[1])

    def _without_held_out(self, rows: Labels) -> Labels:
        return rows[rows < self.summed_rows]

    @cached_property
    def _label_counts(self) -> Array:
        """C, this site's part of `Summary.label_counts`."""
        return self._count_by_class(self.labels[self._without_held_out(self.distinct_rows)])

    @cached_property
    def _usual_redraws(self) -> Array | None:
        """C, the prior shares of the classes among wrong labels, or None for even shares."""
        if not self.errs_within_site_classes:
            return None
        is_used = self._label_counts > 0
        return noise.normalised(is_used + _UNUSED_LABEL_WEIGHT)

    @cached_property
    def _independent_rows(self) -> Labels:
        """The indices of the labelled rows that are the first of their group, or in none."""
        is_first = self.groups.leading if self.groups else True
        return np.flatnonzero((self.labels != NO_LABEL) & is_first)

    @cached_property
    def _sureness(self) -> Array:
        return self.scores.sureness()


def assess_alone(site: JudgedSite, label_shares: Array) -> Assessment:
    """Assess one site from its own rows, for when it may send nothing or has no federation."""
    survey = site.survey(label_shares, int((site.labels != NO_LABEL).sum()))
    summary = Summary.of(survey, label_shares)
    return Assessment(summary, site.tallies(summary), site_count=1)


def _fixed_sample(row_count: int, max_size: int) -> Labels:
    """Return the sorted indices of a random sample of rows, which is the same on every call."""
    if max_size >= row_count:
        return np.arange(row_count)
    return np.sort(np.random.default_rng(0).permutation(row_count)[:max_size])


def _interpolate(first: Array, second: Array, second_weight: float) -> Array:
    return np.asarray((1 - second_weight) * first + second_weight * second)
