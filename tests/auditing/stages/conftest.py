"""Sites with a known truth, and their assessment without a federation."""

from types import SimpleNamespace

import numpy as np
import pytest

from fedsift.auditing.stages.assessment import Assessment, Summary, smoothed_shares
from fedsift.auditing.stages.judged_site import JudgedSite
from fedsift.auditing.stages.scores import Scores


@pytest.fixture
def drawn_site():
    """Draw Gaussian classes, an ideal judge's scores for them, and labels with some flipped.

    The scores are those for even classes. `mix` is the site's own, and `shift` turns the flips from
    random ones into a habit.
    """

    def drawn_site(rng, rows, classes, separation, rate=0.0, mix=None, shift=None):
        truth = rng.choice(classes, rows, p=mix)
        logits = separation * (
            separation * np.eye(classes)[truth] + rng.normal(size=(rows, classes))
        )
        other = (truth + (shift or rng.integers(1, classes, rows))) % classes
        labels = np.where(rng.random(rows) < rate, other, truth)
        scores = Scores.from_calibrated(logits, np.full(classes, 1 / classes))
        return SimpleNamespace(
            judged=JudgedSite(scores, labels, rows),
            scores=scores,
            labels=labels,
            truth=truth,
            evidence=np.eye(classes, dtype=bool)[labels],
            wrong_share=(labels != truth).mean(),
        )

    return drawn_site


@pytest.fixture
def assess():
    """Take the two sums of an assessment over some drawn sites."""

    def added(parts):
        totals = {name: sum(getattr(part, name) for part in parts) for name in vars(parts[0])}
        return type(parts[0])(**totals)

    def assess(sites):
        counts = sum(site.evidence.sum(0) for site in sites)
        shares = smoothed_shares(counts)
        survey = added([site.judged.survey(shares, counts.sum()) for site in sites])
        summary = Summary.of(survey, shares)
        tallies = added([site.judged.tallies(summary) for site in sites])
        return Assessment(summary, tallies, len(sites))

    return assess
