"""A site's audit.html, as its data manager sees it in Chromium."""

import re
import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import fedsift
from fedsift.auditing.stages.bounds import NoiseBound
from fedsift.auditing.stages.verdicts import make_verdicts
from fedsift.core.decisions import DROPPED, UNSURE, Decisions
from fedsift.evaluation.metrics.paired import Alone, Paired, PairedBrier
from fedsift.reports.site_page.page import render_site_page
from fedsift.store.review_file import load_review
from tests.browsing import HEIGHT, HOSTILE, assert_in_view, assert_legible, each_width, watched_page

pytestmark = pytest.mark.slow

ROWS = 240  # at each of two sites
SITE = "<b>St Mary's"
CLASSES = [HOSTILE, "balance_not_updated_after_cheque_or_cash_deposit" * 2, "تحويل مرفوض"]
MESSAGE = "لم تصل بطاقتي بعد، ماذا أفعل؟ " + HOSTILE + " " + "x" * 500
IDS = [f"<i>S{number:04}" for number in range(2 * ROWS)]
RELEASES = Path(__file__).parents[1] / "releases"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Audit a Parquet file of 100 columns, whose text comes last. One site has wrong labels."""
    rng = np.random.default_rng(0)
    truth = np.arange(2 * ROWS) % 3
    numbers = rng.normal(size=(2 * ROWS, 96)) + 8 * np.eye(96)[truth]
    is_flipped = (np.arange(2 * ROWS) < ROWS) & (rng.random(2 * ROWS) < 0.3)
    table = pd.DataFrame({"ref": IDS, "amount": 1304210.95, HOSTILE: np.float32(0.1)})
    table = table.join(pd.DataFrame(numbers.round(2)).add_prefix("x")).assign(
        message=MESSAGE,
        label=np.array(CLASSES)[(truth + is_flipped) % 3],
        site=np.repeat([SITE, "clean"], ROWS),
    )
    folder = tmp_path_factory.mktemp("site's page")
    table.to_parquet(folder / "rows.parquet")
    unused = ",".join(["message", *(f"x{number}" for number in range(3, 96))])
    settings = "engine=local", "rounds=3", "data.id=ref", f"data.drop={unused}"
    return fedsift.audit(
        folder / "rows.parquet", *settings, label="label", site="site", out=folder / "run"
    )


def site_result(run, name=SITE):
    return next(site for site in run["sites"] if site["name"] == name)


def site_folder(run, name=SITE):
    return Path(run["out"], site_result(run, name)["folder"])


@pytest.fixture(scope="module")
def stored(run):
    """The site's stored audit, but with six suspects only, as a short page is quick to check."""
    stored = load_review(site_folder(run) / "review.safetensors")
    beliefs = stored.grounds.beliefs
    suspects = np.argsort((beliefs.posterior * stored.site.evidence).sum(1))[:6]
    posterior = stored.site.evidence.astype(float)
    posterior[suspects] = beliefs.posterior[suspects]
    grounds = replace(stored.grounds, beliefs=replace(beliefs, posterior=posterior))
    return replace(stored, grounds=grounds)


@pytest.fixture(scope="module")
def page(browser):
    with watched_page(browser, 1280) as page:
        yield page


def show(page, stored, folder=Path("run/sites/a"), decisions=None, **beliefs):
    """Show a stored audit's page, with some decisions or other beliefs. Return its verdicts."""
    site = stored.site
    if decisions:
        site = replace(site, evidence=decisions.applied(site.evidence), decisions=decisions)
    beliefs = replace(stored.grounds.beliefs, **beliefs)
    verdicts = make_verdicts(beliefs, site.evidence, decisions, stored.seed, site.name)
    page.set_content(
        render_site_page(site, stored.classes, verdicts, stored.left, stored.alone, folder)
    )
    return verdicts


def listed(page, section="suspects"):
    """Return the id, given label, suggested label and verdict of each listed row."""
    return page.locator(f"#{section} tbody tr").evaluate_all(
        """rows => rows.map(row => [row.querySelector("b"), ...[...row.cells].slice(1)]
                                    .map(element => element.innerText))"""
    )


def text(page, section):
    return " ".join(page.locator(f"#{section}").inner_text().split())


def commands(page):
    return [shlex.split(line) for line in page.locator(".command").all_inner_texts()]


def assert_beside_its_labels(content):
    """A row's content and both its labels are on one screen, side by side."""
    (content_box, given, suggested), width = content.evaluate(
        """content => {
          const row = content.closest("tr");
          row.scrollIntoView();
          const parts = [content, ...row.querySelectorAll("td > bdi")];
          return [parts.map(part => part.getBoundingClientRect().toJSON()), innerWidth];
        }"""
    )
    for box in (content_box, given, suggested):
        assert 0 <= box["left"] < box["right"] <= width
        assert 0 <= box["top"] < box["bottom"] <= HEIGHT
    assert content_box["right"] <= min(given["left"], suggested["left"])


def test_a_suspects_text_stands_beside_its_labels_at_every_width(stored, page):
    show(page, stored)
    row = page.locator("#suspects tbody tr").first
    message = row.locator("p")
    for _ in each_width(page):
        assert_beside_its_labels(message)
        assert page.locator("#confusions .wide").evaluate("e => e.scrollWidth <= e.clientWidth")
    page.set_viewport_size({"width": 1920, "height": HEIGHT})
    assert_beside_its_labels(message)
    assert_legible(page)

    assert message.inner_text() == f"message {MESSAGE[:400]}…"
    assert message.evaluate("e => getComputedStyle(e).direction") == "rtl"
    assert "The review page shows 79 more columns" in text(page, "suspects")


def test_cells_read_as_in_the_parquet_file_and_markup_stays_text(stored, page):
    show(page, stored)
    cells = page.locator("#suspects tbody tr").first.locator("li")
    for _ in each_width(page):
        assert cells.all_inner_texts()[:2] == ["amount 1304210.95", f"{HOSTILE} 0.1"]
    assert page.locator("h1").inner_text() == f"Label audit: {SITE}"
    assert not page.locator("img, script, h1 b, bdi i").count()


def test_what_is_announced_is_listed_as_audit_csv_has_it(run, page):
    page.goto((site_folder(run) / "audit.html").as_uri())
    audit = pd.read_csv(site_folder(run) / "audit.csv")
    suspects = audit[audit["action"] != "keep"]
    site = site_result(run)
    assert len(suspects) == site["relabel"] + site["review"] > 50
    assert f"Corrected by the audit ({site['relabel']})" in text(page, "suspects")
    for _ in each_width(page):
        announced = text(page, "suspects")
        assert f"{len(suspects)} suspects, the 50 most likely to be wrong are listed" in announced
        assert f"The other {len(suspects) - 50} are in audit.csv" in announced
        expected = suspects[["id", "given", "suggested"]][:50].to_numpy().tolist()
        assert [row[:3] for row in listed(page)] == expected
    assert commands(page)[0] == ["fedsift", "review", str(site_folder(run))]


def test_the_page_leads_with_four_plain_answers_and_a_picture(run, stored, page):
    noise = show(page, stored, site_folder(run)).noise_figures()
    for _ in each_width(page):
        page.evaluate("scrollTo(0, 0)")
        assert_in_view(page.locator("#problem .headline"), page.locator("#problem svg"))
    assert_in_view(*page.locator(".answer h2").all())
    assert f"Yes: about {noise['estimate']:.0%} of its labels are wrong." in text(page, "problem")
    assert f"at least {int(100 * noise['low'])} wrong" in text(page, "problem")
    assert "95% confidence" in text(page, "certainty")
    assert "beats guessing" in text(page, "model")
    assert commands(page)[-1] == ["fedsift", "predict", str(run["out"]), "new.csv"]

    words = page.locator("body").inner_text()
    assert not re.search(r"\b(noise|alone|suspicion|federating|judge|loss)\b", words, re.IGNORECASE)
    assert "keep it at the site" in words
    assert "cancel out, so masked sums show" in text(page, "privacy")


def test_the_share_and_its_picture_are_those_of_the_result(run, page):
    page.goto((site_folder(run) / "audit.html").as_uri())
    noise = site_result(run)["noise"]
    assert f"about {noise['estimate']:.0%} of its labels" in text(page, "problem")
    dots = page.locator("#problem svg").evaluate(
        """svg => [...svg.children].map(path => [...Array(100).keys()].filter(
             n => path.isPointInStroke(new DOMPoint(n % 10, Math.floor(n / 10)))).length)"""
    )
    assert np.cumsum(dots).tolist() == [
        int(100 * noise["low"]),
        round(100 * noise["estimate"]),
        100,
    ]


def test_a_clean_site_is_told_so_calmly(run, page):
    page.goto((site_folder(run, "clean") / "audit.html").as_uri())
    assert "No: its labels look clean." in text(page, "problem")
    assert "a review is optional" in text(page, "next")
    assert not page.locator(".bad, .warn, path.surely, #suspects").count()


def test_where_the_audit_cannot_tell_it_gives_no_share_and_no_chances(stored, page):
    verdicts = show(page, stored, bound=NoiseBound(), measures=False)
    assert "cannot tell" in text(page, "problem")
    assert f"{(verdicts.action != 'keep').mean():.1%} of the labels in doubt" in text(
        page, "problem"
    )
    assert not page.locator("#problem .good, #confusions").count()
    assert not any("%" in row[3] for row in listed(page))


def test_no_suspect_is_offered_the_label_that_it_has(stored, page):
    posterior = stored.site.evidence.astype(float)
    posterior[0] = np.where(posterior[0], 0.6, 0.2)
    show(page, stored, posterior=posterior, conflicting=np.arange(ROWS) == 1)
    for _ in each_width(page):
        doubted, copied = listed(page)
        assert doubted[2:] == ["no better one found", "40%\nneeds a look"]
        assert copied[2] == "none, but a copy has another label"
    assert "This site has 2 suspects, listed here." in text(page, "suspects")


def test_rows_without_a_single_label_have_a_list_of_their_own(stored, page):
    evidence = stored.site.evidence.copy()
    evidence[:2] = [[True, True, True], [True, False, True]]
    posterior = stored.grounds.beliefs.posterior.copy()
    posterior[:2] = [[0.4, 0.3, 0.3], [0.1, 0, 0.9]]
    show(page, replace(stored, site=replace(stored.site, evidence=evidence)), posterior=posterior)
    first, _, last = stored.classes
    for _ in each_width(page):
        assert listed(page, "unlabelled") == [
            [stored.site.ids[1], f"{first}|{last}", last, "90%\nfilled in"],
            [stored.site.ids[0], "none", first, "40%\nneeds a look"],
        ]
    assert not {row[0] for row in listed(page)} & set(stored.site.ids[:2])


def decisions_on_top_suspects(page, stored):
    """Change the first suspect, keep the second, drop the third, and be unsure of the fourth."""
    verdicts = show(page, stored)
    places = np.argsort(-verdicts.suspicion)[:4]
    decisions = Decisions.none(stored.site.evidence)
    kept = stored.site.evidence[places[1]].argmax()
    decisions.answers[places] = verdicts.suggested[places[0]], kept, DROPPED, UNSURE
    return decisions, verdicts


def test_decided_rows_are_counted_and_are_no_longer_suspects(run, stored, page):
    decisions, before = decisions_on_top_suspects(page, stored)
    totals = show(page, stored, site_folder(run), decisions).totals()
    assert "4 rows: 1 kept, 1 changed, 1 dropped and 1 marked unsure" in text(page, "problem")
    assert not {row[0] for row in listed(page)} & set(stored.site.ids[decisions.answers != -1])
    suspects = (before.action != "keep").sum() - 4
    assert totals["relabel"] + totals["review"] == suspects
    assert f"{suspects} suspects" in text(page, "suspects")
    assert ["fedsift", "run", f"{run['out']}/config.toml"] in [line[:3] for line in commands(page)]


@pytest.mark.parametrize(
    ("folder", "path"),
    [("/site/runs/may 1", "runs/may 1"), ("/srv/it's/runs/may 1", "/srv/it's/runs/may 1")],
)
def test_a_deployed_site_gets_only_commands_that_work_there(stored, page, folder, path):
    decisions, _ = decisions_on_top_suspects(page, stored)
    show(page, stored, Path(folder), decisions)
    is_in_container = path != folder
    under_docker = ["docker", "compose", "run", "--rm", "--service-ports", "review", path]
    assert commands(page) == [
        ["fedsift", "review", path],
        ["data.decisions=sites:runs/may 1"],
        ["fedsift", "predict", path, "new.csv"],
        ["fedsift", "check", path, "new.csv"],
        ["fedsift", "export", path, "--out", "model.onnx"],
        *[under_docker] * is_in_container,
    ]
    assert ("in the site's folder, which holds runs/" in text(page, "next")) == is_in_container


def test_a_thousand_classes_give_a_short_list_of_pairs(stored, page):
    labels = np.arange(ROWS) // 4
    truth = np.where(np.arange(ROWS) < 80, 999 - labels, labels)  # 20 pairs of 4 rows
    site = replace(stored.site, evidence=np.eye(1000, dtype=bool)[labels])
    many = replace(stored, site=site, classes=[f"class {number}" for number in range(1000)])
    show(page, many, posterior=np.eye(1000)[truth])
    for _ in each_width(page):
        pairs = page.locator("#confusions tbody tr").all_inner_texts()
        assert len(pairs) == 5
        assert pairs[0] == "class 19\tclass 980\tabout 4\t100%"
    assert "Other pairs of classes make up 75%" in text(page, "confusions")


def test_a_model_that_has_not_learned_is_not_recommended(run, stored, page):
    alone = Alone("boosting", Paired(60, 0, 0, 40), None, commonest_rows=60, learned=False)
    show(page, replace(stored, alone=alone), site_folder(run))
    assert "the wrong labels may be the cause" in text(page, "model")
    show(page, replace(stored, alone=alone), site_folder(run), bound=NoiseBound())
    assert "has not learned" in text(page, "model")
    assert "Do not rely on the model" in text(page, "next")
    assert "predict" not in text(page, "next")


def test_a_site_that_is_lucky_on_random_labels_is_not_told_to_use_the_model(
    audit, page, monkeypatch
):
    monkeypatch.setattr("fedsift.auditing.tasks.alone.has_learned", lambda *counts: True)
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": rng.normal(size=300), "label": rng.choice(["a", "b"], 300)})
    run = audit(table.assign(site=["n", "s"] * 150), label="label", site="site")
    stored = load_review(site_folder(run, "n") / "review.safetensors")
    lucky = stored.alone._replace(shared=Paired(22, 0, 0, 8), commonest_rows=15)
    show(page, replace(stored, alone=lucky), site_folder(run, "n"))
    assert "too few test rows" in text(page, "model")
    assert "predict" not in text(page, "next")
    assert listed(page)[0][0].startswith("Row ")


def test_where_a_class_is_rare_the_brier_score_says_which_model_is_better(stored, page):
    brier = PairedBrier(200, 0.09, 0.07, 0.01, 0.7, None)
    show(page, replace(stored, alone=Alone("boosting", Paired(160, 20, 0, 20), None, brier)))
    assert "this site's rows only does better" in text(page, "model")
    for _ in each_width(page):
        cells = page.locator("#alone tbody tr").last.locator("td").all_inner_texts()
        assert cells == ["–", "0.0700", "-0.0200 (-0.0300 to -0.0100)"]


def test_what_an_earlier_release_stored_is_shown_and_explained(page):
    stored = load_review(RELEASES / "01157fd/finished/sift/sites/north/review.safetensors")
    show(page, stored)
    assert f"It matches {stored.alone.shared.accuracies[0]:.0%} of" in text(page, "model")
    assert all(paragraph in text(page, "privacy") for paragraph in stored.left)
    assert "Numbers added up over many rows" in text(page, "privacy")


def test_images_stand_beside_their_labels_with_a_text_alternative(stored, page, tmp_path):
    Image.new("RGB", (300, 200), "teal").save(tmp_path / "scan.png")
    paths = [str(tmp_path / "scan.png")] * ROWS
    places = np.argsort(-show(page, stored).suspicion, kind="stable")
    paths[places[1]] = str(tmp_path / "gone.png")
    sheet = replace(stored.site.sheet, image="amount", paths=paths)
    show(page, replace(stored, site=replace(stored.site, sheet=sheet)))
    rows = page.locator("#suspects tbody tr")
    image = rows.first.get_by_role("img", name=f"The image of {stored.site.ids[places[0]]}")
    assert image.evaluate("image => image.naturalWidth") == 96
    for _ in each_width(page):
        assert_beside_its_labels(image)
    assert "The image can no longer be read." in rows.nth(1).inner_text()
