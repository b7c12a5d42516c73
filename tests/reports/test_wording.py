"""The terminal and the pages say only what a result shows."""

from pathlib import Path

import pytest

from fedsift.evaluation.metrics.paired import Alone, Paired, PairedBrier
from fedsift.reports.next_steps import next_steps, site_next_step
from fedsift.reports.noise_wording import noise_words
from fedsift.reports.report import render_report
from fedsift.reports.site_page import comparison_table
from fedsift.reports.summary import check_lines, headline, ordered_sites, site_table
from fedsift.store.migrations import migrate_result
from fedsift.store.review_file import load_review


def visible(estimate, low=0.0):
    return {"estimate": estimate, "low": low, "high": None, "basis": "visible"}


def reviewed(estimate, low, high):
    return {"estimate": estimate, "low": low, "high": high, "basis": "reviewed"}


def site(name, noise, **figures):
    site = {"name": name, "folder": name, "rows": 400, "counts": [300, 100], "noise": noise}
    site |= {"relabel": 0, "review": 4, "fill": 0, "noisier": False}
    if noise["estimate"] is not None:
        site["estimated_noise"] = noise["estimate"]
    return site | figures


def result(noise, *sites, **figures):
    return {
        "strategy": "sift",
        "classes": ["well", "sick"],
        "rounds": 3,
        "seconds": {"total": 1},
        "accuracy": 0.75,
        "balanced_accuracy": 0.5,
        "confusion": [[60, 0], [20, 0]],
        "scored_on": "test",
        "notes": [],
        "reviewable": True,
        "noise": noise,
        "sites": list(sites),
    } | figures


def report(result):
    return " ".join(render_report(result, []).split())


@pytest.mark.parametrize(
    ("noise", "words"),
    [
        (visible(0.091, 0.079), "about 9%, and at least 7%;"),
        (visible(0.29, 0.29), "about 29%, and at least 29%;"),
        (visible(0.021, 0.0049), "about 2.1%, and at least 0.4%;"),
        (visible(0.01, 0.0002), "about 1.0%;"),
        (visible(0.004), "about 0.4%, and possibly none;"),
        (visible(None), "cannot tell: review 50 rows"),
        (reviewed(0.084, 0.061, 0.174), "8.4% of labels still wrong (95% interval 6.1% to 17.4%)"),
    ],
)
def test_the_noise_in_words(noise, words):
    name, value = noise_words(noise)
    assert value.startswith(words)
    assert [name, value] in headline(result(noise, site("a", noise)))
    assert f"{name}: {value}" in check_lines(["keep"], [], noise)


@pytest.mark.parametrize(
    ("noise", "figures", "words"),
    [
        (visible(0.004), {}, "look clean"),
        (visible(0.015, 0.005), {}, "Review the 4 flagged labels"),
        (visible(0.03), {}, "Review the 4 flagged labels"),
        (visible(0.004), {"relabel": 3}, "Review the 7 flagged labels"),
        (visible(0.03), {"review": 0}, "some may be wrong: review 50 rows"),
        (visible(None), {}, "cannot tell how many labels are wrong: review 50 rows"),
    ],
)
def test_labels_are_called_clean_only_where_that_can_be_told(noise, figures, words):
    only = site("a", noise, **figures)
    for advice in (next(next_steps(result(noise, only))), site_next_step(only, noise)):
        assert words in advice
        assert ("clean" in advice) == ("clean" in words)


def test_a_run_is_clean_only_if_every_site_and_their_total_are():
    clean = site("a", visible(0.004))
    assert "clean" not in next(next_steps(result(visible(0.004, 0.001), clean)))
    mixed = result(visible(0.004), clean, site("b", visible(None)))
    assert "clean" not in next(next_steps(mixed))
    header, rows = site_table(mixed["sites"])
    assert [row[header.index("noise")] for row in rows] == ["0.4%", "cannot tell"]


@pytest.mark.parametrize(
    ("a", "b", "noisier", "is_clear"),
    [
        (visible(0.05, 0.02), visible(0.2, 0.1), False, False),
        (visible(0.05, 0.02), visible(0.2, 0.1), True, True),
        (reviewed(0.05, 0.02, 0.12), reviewed(0.2, 0.1, 0.3), False, False),
        (reviewed(0.05, 0.02, 0.09), reviewed(0.2, 0.1, 0.3), False, True),
    ],
)
def test_a_site_comes_first_only_if_it_is_clearly_noisier(a, b, noisier, is_clear):
    both = result(visible(0.1, 0.05), site("a", a), site("b", b, review=80, noisier=noisier))
    assert ordered_sites(both)[0]["name"] == ("b" if is_clear else "a")
    assert ("at b" in next(next_steps(both))) == is_clear
    assert ("their order says nothing" in report(both)) != is_clear


def test_a_site_that_surely_has_noise_is_listed_before_one_that_may_have_none():
    both = result(visible(0.1, 0.05), site("a", visible(None)), site("b", visible(0.2, 0.1)))
    assert [each["name"] for each in ordered_sites(both)] == ["b", "a"]


def test_a_single_round_is_not_called_rounds():
    one = result(visible(None), site("a", visible(None)), rounds=1)
    assert headline(one)[0][1].startswith("sift: 1 site, 400 rows, 1 round, ")


@pytest.mark.parametrize("absent", [["noisier"], ["noisier", "noise"]])
@pytest.mark.parametrize("estimate", [0.0, 0.09])
def test_the_estimate_of_an_earlier_release_is_no_bound(absent, estimate):
    noise = visible(estimate, estimate)
    old = result(noise, site("a", noise))
    for key in absent:
        old.pop(key, None)
        del old["sites"][0][key]
    page = report(migrate_result(old))
    assert ("9%" if estimate else "0.0%") in page
    assert ", at least" not in page
    assert "and at least" not in page
    assert "look clean" not in page


@pytest.mark.parametrize("learned", [True, None, False])
def test_a_model_that_has_not_learned_is_called_so_and_not_recommended(learned):
    run = result(visible(None), site("a", visible(None)), model_learned=learned)
    for text in (" ".join(next_steps(run)), report(run)):
        assert ("has not learned" in text) == (learned is False)
        assert ("Use the model" in text) == (learned is not False)


def test_where_a_class_is_rare_the_brier_score_decides():
    brier = PairedBrier(200, 0.09, 0.07, 0.01, 0.7, None)
    accuracy = Paired(160, 20, 0, 20)
    assert accuracy.lead["low"] > 0
    alone = Alone("boosting", accuracy, None, brier)
    assert alone.lead["high"] < 0
    assert comparison_table(alone)[2][1:] == ["–", "0.0700", "-0.0200 (-0.0300 to -0.0100)"]
    behind = site("a", visible(None), **accuracy.figures(), **brier.figures())
    assert "At a, a model of its own" in " ".join(next_steps(result(visible(None), behind)))


def test_a_comparison_that_an_earlier_release_stored_is_still_shown():
    site_folder = Path(__file__).parents[1] / "releases/01157fd/finished/sift/sites/north"
    alone = load_review(site_folder / "review.safetensors").alone
    assert comparison_table(alone)[0][1] == "accuracy"
