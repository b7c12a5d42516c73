"""The four answers say only what a result shows."""

import json
from pathlib import Path

import numpy as np
import pytest

from fedsift.evaluation.metrics.paired import Paired, PairedBrier
from fedsift.reports.answers.findings import Finding, site_findings
from fedsift.reports.run_page.page import render_report
from fedsift.reports.summary import check_lines
from fedsift.reports.wording.noise import noise_words, share_words
from fedsift.store.migrations import migrate_result
from tests.reports.invented_results import (
    answers,
    decisions,
    result,
    reviewed,
    scores,
    site,
    visible,
)

RELEASED = sorted((Path(__file__).parents[1] / "releases").rglob("result.json"))
UNKNOWN = visible(None)


def order(run):
    return [each.name for each in site_findings(run)]


@pytest.mark.parametrize(
    ("noise", "words"),
    [
        (visible(0.091, 0.079), "about 9%, at least 7%"),
        (visible(0.29, 0.29), "about 29%, at least 29%"),
        (visible(0.021, 0.0049), "about 2.1%, at least 0.4%"),
        (visible(0.01, 0.0002), "about 1.0%"),
        (visible(0.004), "about 0.4%, possibly none"),
        (UNKNOWN, "cannot tell"),
        (reviewed(0.084, 0.069, 0.171), "about 8%, between 6% and 18%"),
        (reviewed(0.0, 0.0, 0.0201), "about 0%, between 0% and 2.1%"),
    ],
)
def test_limits_are_rounded_outwards(noise, words):
    assert share_words(noise) == words
    assert check_lines(["keep", "review"], [], noise) == [
        ": ".join(noise_words(noise)),
        "Of 2 rows, 1 row needs a look.",
    ]


@pytest.mark.parametrize(
    ("noise", "figures", "is_clean"),
    [
        (visible(0.004), {}, True),
        (reviewed(0.004, 0, 0.03), {}, True),
        (reviewed(0.004, 0, 0.2), {}, False),
        (visible(0.015, 0.005), {}, False),
        (visible(0.03), {}, False),
        (visible(0.004), {"relabel": 3}, False),
        (UNKNOWN, {"review": 0}, False),
    ],
)
def test_labels_are_called_clean_only_where_that_can_be_told(noise, figures, is_clean):
    said = answers(result(noise, site("a", noise, **figures)))
    assert ("look clean" in said["problem"]) == is_clean
    assert ("look clean" in said["next"]) == is_clean


def test_a_run_is_clean_only_if_every_site_and_their_total_are():
    clean = site("a", visible(0.004))
    for run in (
        result(visible(0.004, 0.001), clean),
        result(visible(0.004), clean, site("b", UNKNOWN)),
    ):
        assert not answers(run)["problem"].startswith("None")
        assert "clean" not in answers(run)["next"]


@pytest.mark.parametrize(
    ("a", "b", "noisier", "is_clear"),
    [
        (visible(0.05, 0.02), visible(0.2, 0.1), False, False),
        (visible(0.05, 0.02), visible(0.2, 0.1), True, True),
        (reviewed(0.05, 0.02, 0.12), reviewed(0.2, 0.1, 0.3), False, False),
        (reviewed(0.05, 0.02, 0.09), reviewed(0.2, 0.1, 0.3), False, True),
    ],
)
def test_a_site_is_called_worse_only_if_it_clearly_is(a, b, noisier, is_clear):
    said = answers(result(visible(0.1, 0.05), site("a", a), site("b", b, noisier=noisier)))
    assert ("At b, clearly more" in said["problem"]) == is_clear
    assert ("Start at b." in said["next"]) == is_clear
    assert ("No site is known to be worse" in said["problem"]) != is_clear


def test_the_advice_does_not_pass_over_a_site_with_a_higher_share():
    marked = site("b", visible(0.25, 0.1), noisier=True)
    run = result(visible(0.3, 0.2), site("a", UNKNOWN), marked, site("c", visible(0.68, 0.4)))
    assert order(run) == ["c", "b", "a"]
    assert "Start at c, then b." in answers(run)["next"]


@pytest.mark.parametrize(("agreement", "stands_out"), [(0.15, True), (0.42, False)])
def test_many_doubts_make_a_site_stand_out_only_with_a_clearly_lower_agreement(
    agreement, stands_out
):
    doubted = site("doubted", UNKNOWN, 800, review=287, agreement=agreement)
    run = result(UNKNOWN, site("quiet", UNKNOWN, 800), doubted)
    said = answers(run)
    assert ("At doubted, the audit doubts far more" in said["problem"]) == stands_out
    assert ("Start at doubted" in said["next"]) == stands_out
    assert "surely" not in said["problem"]
    assert order(run) == ["doubted", "quiet"]


def test_chance_makes_none_of_a_thousand_equal_sites_stand_out():
    disputes = np.random.default_rng(0).binomial(40, 0.06, 1000).tolist()
    sites = [
        site(str(number), UNKNOWN, 40, review=count, agreement=1 - count / 40 / 0.375)
        for number, count in enumerate(disputes)
    ]
    assert {each.finding for each in site_findings(result(UNKNOWN, *sites))} == {Finding.UNKNOWN}


def test_rows_without_a_label_are_not_labels_in_doubt():
    sparse = site("a", UNKNOWN, counts=[30, 10], review=64, fill=300)
    said = answers(result(UNKNOWN, sparse))
    assert "doubts 4 of 40 labels" in said["problem"]
    assert "64 rows need a look and 300 labels were filled in" in said["next"]
    candidates_only = sparse | {"counts": [0, 0], "review": 100}
    assert "no labels to count" in answers(result(UNKNOWN, candidates_only))["problem"]


def test_dropped_rows_do_not_hide_the_other_labels_in_doubt():
    dropped = {"total": 20, "kept": 0, "changed": 0, "dropped": 20, "unsure": 0, "since_run": 20}
    reviewed_site = site("a", UNKNOWN, counts=[280, 100], review=30, decisions=dropped)
    assert "doubts 30 of 380 labels" in answers(result(UNKNOWN, reviewed_site))["problem"]


@pytest.mark.parametrize(
    ("figures", "words"),
    [
        (scores([[145, 5], [15, 35]]), "It beats guessing: 90% against 75%."),
        (scores([[140, 10], [38, 12]]), "It does not clearly beat guessing: 76% against"),
        (scores([[150, 0], [50, 0]]), "It does not clearly beat guessing: 75% against"),
        (scores([[130, 20], [40, 10]], False), "No. The model has not learned."),
        (scores([[150, 0], [50, 0]], None), "No. The model has not learned."),
        (scores([[30, 120], [40, 10]], None), "No. The model has not learned."),
        (scores([[9, 0], [0, 9]], None), "There are too few test rows to tell."),
        ({"accuracy": None, "confusion": None}, "That is not known."),
    ],
)
def test_only_a_model_that_beats_guessing_is_recommended(figures, words):
    said = answers(result(UNKNOWN, site("a", UNKNOWN), **figures))
    assert said["model"].startswith(words)
    assert ("fedsift predict" in said["next"]) == ("It beats" in words)


@pytest.mark.parametrize(
    ("low", "has_held_out_rows", "repeats_mistakes"),
    [(0.34, True, True), (0.17, True, False), (0.34, False, False)],
)
def test_a_model_that_matches_more_labels_than_are_right_is_not_recommended(
    low, has_held_out_rows, repeats_mistakes
):
    noise = reviewed(0.43, low, 0.52)
    figures = Paired(170, 10, 10, 10).figures() if has_held_out_rows else {}
    said = answers(result(noise, site("a", noise, **figures)))
    assert ("It has learned wrong labels too" in said["model"]) == repeats_mistakes
    assert ("fedsift predict" in said["next"]) != repeats_mistakes


@pytest.mark.parametrize(("marked", "are_most_unmarked"), [(4, True), (90, False)])
def test_few_marked_rows_do_not_hide_what_a_review_has_measured(marked, are_most_unmarked):
    noise = reviewed(0.43, 0.34, 0.52)
    said = answers(result(noise, site("a", noise, review=marked)))
    assert ("Most wrong labels are not marked" in said["next"]) == are_most_unmarked


def test_a_high_accuracy_does_not_hide_a_rare_class_that_is_mostly_missed():
    said = answers(result(UNKNOWN, site("a", UNKNOWN), **scores([[2144, 2], [60, 27]])))
    assert "has a weak spot. It finds only 27 of the 87 rows labelled “sick”." in said["model"]
    assert "see its errors in the report" in said["next"]


@pytest.mark.parametrize("noise", [visible(0.2, 0.1), reviewed(0.2, 0.1, 0.3)])
def test_a_model_adapted_to_labels_that_a_review_refutes_is_not_offered(noise):
    steps = answers(result(noise, site("a", noise, adapted=True)))["next"]
    assert ("adapted" in steps) == (noise["basis"] == "visible")


def test_the_overall_share_says_which_sites_it_is_of():
    noise = visible(0.3, 0.2)
    candidates_only = site("b", UNKNOWN, counts=[0, 0])
    said = answers(result(noise, site("a", noise), candidates_only))
    assert "That is only for a." in said["certainty"]
    assert "At b, no row has exactly one label" in said["problem"]
    said = answers(result(noise, site("a", noise), site("b", UNKNOWN)))
    assert "a rough guess where the audit cannot tell" in said["certainty"]


def test_no_doubts_are_no_comfort_where_nothing_was_learned():
    run = result(UNKNOWN, site("a", UNKNOWN, review=0), model_learned=False)
    assert "no pattern against which to check" in answers(run)["problem"]


def test_a_model_stands_beside_guessing_with_counts_and_what_it_was_scored_on():
    run = result(UNKNOWN, site("a", UNKNOWN), accuracy=0.72, scored_rows=250)
    said = answers(run)["model"]
    for words in ("given label on 180 of 250 test rows", "66% to 77%", "“well”, matches 150"):
        assert words in said


@pytest.mark.parametrize("since_run", [0, 21])
def test_figures_from_before_a_review_say_so(since_run):
    noise = reviewed(0.08, 0.05, 0.15)
    run = result(noise, site("a", noise), decisions=decisions(21, since_run))
    said = answers(run)
    assert "21 rows: 17 kept and 4 changed" in said["certainty"]
    assert ("from before the review" in said["model"]) == bool(since_run)
    assert ("data.decisions=/data/runs/first" in said["next"]) == bool(since_run)


def test_under_differential_privacy_nothing_is_claimed_of_any_site():
    sites = [{"name": name, "rows": None, "folder": name} for name in "ab"]
    run = result(UNKNOWN, *sites, privacy={"epsilon": 4, "delta": 1e-5, "unit": "row"})
    assert answers(run)["problem"].startswith("Only each site can see that.")
    assert "cannot tell" not in render_report(run, [])


def test_where_a_class_is_rare_the_brier_score_decides():
    accuracy = Paired(160, 20, 0, 20)
    assert accuracy.lead["low"] > 0
    brier = PairedBrier(200, 0.09, 0.07, 0.01, 0.7, None)
    run = result(UNKNOWN, site("a", UNKNOWN, **accuracy.figures(), **brier.figures()))
    assert "At a, a model trained on that site's rows only" in answers(run)["next"]
    assert "Its own model" in render_report(run, [])


@pytest.mark.parametrize("path", RELEASED, ids=lambda path: "/".join(path.parts[-4:-1]))
def test_a_result_of_each_release_is_shown(path):
    stored = json.loads(path.read_text())
    page = render_report(migrate_result(stored), [])
    assert all(f">{site['name']}<" in page for site in stored["sites"])
    if "081265b" in path.parts:  # Its estimates are no bounds.
        assert ", at least" not in page
        assert "look clean" not in page
