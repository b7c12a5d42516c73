"""The claims, on drawn sites whose truth is known."""

import numpy as np
import pytest

from fedsift.auditing.stages import bounds
from fedsift.auditing.stages.judged_site import JudgedSite
from fedsift.core.evidence import NO_LABEL
from fedsift.core.site import Groups


def repeated(site, times, copies):
    """Repeat each row of a site so many ``times``, and make its repeats a group."""
    rows = np.repeat(np.arange(len(times)), times)
    groups = Groups(rows, copies)[:]
    site.judged = JudgedSite(site.scores[rows], site.labels[rows], len(rows), groups)
    site.evidence = site.evidence[rows]
    return site


def findings_of(site, assessment):
    return site.judged.findings(assessment, site.judged.probabilities(assessment, site.evidence))


@pytest.mark.parametrize("classes", [2, 3, 7, 40])
@pytest.mark.parametrize("separation", [0.7, 2, 4])
@pytest.mark.parametrize("rates", [(0, 0, 0), (0.15, 0.15, 0.15), (0, 0, 0.3)], ids=str)
def test_bounds_hold_and_relabels_are_right(drawn_site, assess, classes, separation, rates):
    rng = np.random.default_rng([classes, int(10 * separation)])
    mixes = rng.dirichlet([3] * classes, 3)
    sites = [
        drawn_site(rng, 700, classes, separation, rate, mix)
        for rate, mix in zip(rates, mixes, strict=True)
    ]
    assessment = assess(sites)
    assert assessment.proven_share <= np.mean([site.wrong_share for site in sites])

    right = []
    for site, rate in zip(sites, rates, strict=True):
        findings = findings_of(site, assessment)
        assert findings.wrong_share <= site.wrong_share
        assert not findings.is_noisier or rate > min(rates)
        right += (findings.relabels == site.truth)[findings.relabels != NO_LABEL].tolist()
    assert right.count(False) <= 0.1 * len(right)


def test_random_flips_among_many_classes_are_mostly_proven_and_mended(drawn_site, assess):
    rng = np.random.default_rng(0)
    sites = [drawn_site(rng, 1000, 20, 4, rate=0.2) for _ in range(3)]
    assessment = assess(sites)
    assert 0.15 < assessment.proven_share <= 0.2
    assert (findings_of(sites[0], assessment).relabels != NO_LABEL).mean() > 0.12


def test_a_habit_of_one_site_is_proven_by_the_others_even_with_two_classes(drawn_site, assess):
    rng = np.random.default_rng(0)
    sites = [drawn_site(rng, 1000, 2, 3.5, rate) for rate in (0, 0, 0.3)]
    assessment = assess(sites)
    *clean, noisy = (findings_of(site, assessment) for site in sites)
    assert noisy.is_noisier
    assert noisy.wrong_share > 0.2
    assert (noisy.relabels != NO_LABEL).mean() > 0.15
    assert all(findings.ceiling < 0.03 for findings in clean)


def test_equal_flips_on_two_classes_prove_nothing_and_are_not_called_clean(drawn_site, assess):
    rng = np.random.default_rng(0)
    sites = [drawn_site(rng, 3000, 2, 1.5, 0.1, [1 - risk, risk]) for risk in (0.05, 0.3, 0.6)]
    assessment = assess(sites)
    for site in sites:
        findings = findings_of(site, assessment)
        assert (findings.wrong_share, findings.ceiling, findings.is_noisier) == (0, None, False)


def test_agreeing_on_the_common_class_alone_does_not_make_labels_clean():
    counts = np.zeros((bounds.LEVELS, bounds.ZONES))
    counts[:, bounds.AGREED] = 490
    counts[:, bounds.MIDDLE] = 10
    kappa = bounds.cohens_kappa(3920, np.array([4000, 0]), np.array([3920, 80]))
    assert kappa == pytest.approx(0)
    assert bounds.dispute_ceiling(counts, kappa) is None
    assert bounds.dispute_ceiling(counts, 0.9) == pytest.approx(0.024, abs=0.001)


def test_rare_classes_that_the_judge_never_finds_are_not_taken_for_noise(drawn_site, assess):
    rng = np.random.default_rng(0)
    site = drawn_site(rng, 5000, 8, 4, mix=[0.5, 0.5, 0, 0, 0, 0, 0, 0])
    labels = np.where(rng.random(5000) < 0.1, rng.integers(2, 8, 5000), site.labels)
    site.judged = JudgedSite(site.scores, labels, 5000)
    site.evidence = np.eye(8, dtype=bool)[labels]
    assert assess([site]).proven_share < 0.01


def test_the_reference_is_not_flattered_by_choosing_the_cleaner_sites():
    """Choosing each of these alike sites by the rows that it adds would leave no dispute."""
    zones = (np.random.default_rng(0).random((3000, 10)) < 0.05).astype(int)
    chosen = np.array([bounds.cleaner_rows(site, 0.05) for site in zones])
    assert zones[chosen].mean() == pytest.approx(0.05, abs=0.005)
    assert not bounds.cleaner_rows(np.ones(10, int), 0.05).any()


@pytest.mark.parametrize("classes", [2, 3, 5, 26, 1000])
def test_the_zones_cover_every_other_class_once(classes):
    ranks = np.arange(classes)
    zones = bounds.zones_of(ranks, ranks, np.ones(classes, bool))
    assert np.bincount(zones, minlength=4).tolist() == [1, *bounds.zone_widths(classes)]


def test_the_noise_of_an_easy_site_is_not_spread_over_a_hard_one(drawn_site, assess):
    rng = np.random.default_rng(0)
    sites = [drawn_site(rng, 700, 10, 5, rate=0.3), drawn_site(rng, 2000, 10, 1.5)]
    assessment = assess(sites)
    assert assessment.overall_bound(True).wrong_rows <= 700 * sites[0].wrong_share
    assert findings_of(sites[0], assessment).wrong_share > 0.1


@pytest.mark.parametrize("seed", range(4))
def test_a_misjudged_group_counts_as_one_dispute(drawn_site, assess, seed):
    rng = np.random.default_rng(seed)
    sites = [repeated(drawn_site(rng, 30, 6, 2), np.full(30, 15), copies=False) for _ in range(3)]
    assessment = assess(sites)
    assert assessment.proven_share == 0
    assert not any(findings_of(site, assessment).wrong_share for site in sites)


def test_copies_add_nothing_to_a_bound_and_are_relabelled_together(drawn_site, assess):
    site = drawn_site(np.random.default_rng(0), 1000, 10, 4, rate=0.3)
    times = np.where(site.labels == site.truth, 8, 2)
    wrong_rows = (site.labels != site.truth).sum()
    site = repeated(site, times, copies=True)
    assessment = assess([site])
    assert 0 < assessment.overall_bound(True).wrong_rows <= wrong_rows
    relabels = findings_of(site, assessment).relabels
    assert (relabels != NO_LABEL).any()
    assert (relabels == relabels[site.judged.groups.firsts]).all()
