"""The review page's server, without a browser."""

import io
import shutil
import socket
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from starlette.testclient import TestClient

import fedsift
from fedsift.core.decisions import DROPPED, UNSURE
from fedsift.core.evidence import NO_LABEL
from fedsift.reviewing.reasons import SignIndex, similar_rows
from fedsift.reviewing.review import Review
from fedsift.reviewing.server import create_app
from tests.reviewing.made_up import CANDIDATE_SET, UNLABELLED, messages, wide_rows

slow = pytest.mark.slow


class Client(TestClient):
    """Makes the page's requests."""

    def __init__(self, folder, site=None):
        self.review = Review(Path(folder), site)
        super().__init__(create_app(self.review, "token"), "http://127.0.0.1/token/")

    def read(self, path, **query):
        return self.get(path, params=query).raise_for_status().json()

    def rows(self, count=50, **filters):
        keys = self.read("sequence", **filters)["keys"][:count]
        return self.read("summaries", keys=str(keys))

    def ids(self, **filters):
        return [row["name"] for row in self.rows(2000, **filters)]

    def answer(self, row, answer):
        change = {"rows": [row["key"]], "answers": [answer], "was": [row["answer"]]}
        return self.post("decisions", json=change)


def number(row):
    """Return the number of a row that has no id of the user's."""
    return int(row["name"].removeprefix("Row "))


@slow
def test_learning_on_the_page_finds_hidden_noise_and_the_next_run_agrees(audit, habitual, by_row):
    settings = {"label": "label", "site": "site", "data.true-label": "truth"}
    folder = audit(habitual, **settings)["out"]
    page = Client(folder)
    for _ in range(3):
        for row in page.rows():
            page.answer(row, "abc".index(habitual["truth"][number(row)])).raise_for_status()
        before = page.review.rows
        learned = page.post("learn").json()
        changed = page.rows(900, action="learned")
        assert len(changed) == learned["changed_rows"]
        for row in changed:
            said_before = before.suggested[row["key"]], before.action[row["key"]]
            assert (row["suggested"], row["action"]) != said_before

    figures = page.read("figures")
    noise = page.review.figures()["noise"]
    rows = by_row({"out": folder})
    is_wrong = rows["given"] != habitual["truth"]
    assert (learned["decisions"], figures["decided"], figures["unlearned"]) == (150, 150, 0)
    assert noise["low"] < is_wrong.mean() < noise["high"] < noise["low"] + 0.2
    assert (rows["action"] != "keep")[is_wrong].mean() > 0.7
    again = audit(habitual, f"data.decisions={folder}", **settings)["noise"]
    # The next run weighs the same sample against a judge of its own, so its estimate may differ.
    assert noise["low"] < again["estimate"] < noise["high"]
    assert again["low"] < is_wrong.mean() < again["high"]


@slow
def test_each_filter_passes_the_rows_that_the_files_say(texts):
    page = Client(texts)
    audits = fedsift.load(texts).audits()
    index = page.review.classes.index("pin_lost")
    cases = [
        ({"given": index}, audits["given"] == "pin_lost"),
        ({"suggested": index}, audits["suggested"] == "pin_lost"),
        ({"given": "none"}, audits["id"] == UNLABELLED),
        ({"given": "several"}, audits["id"] == CANDIDATE_SET),
        (
            {"action": "relabel", "site": page.review.names.index("north")},
            (audits["action"] == "relabel") & (audits["site"] == "north"),
        ),
    ]
    for filters, expected in cases:
        assert sorted(page.ids(**filters)) == sorted(audits["id"][expected]) != []
    source = messages().query("text.str.contains('café') and text.str.contains('Monday')")
    assert sorted(page.ids(search="monday CAFÉ")) == source["ref"].tolist() != []
    assert page.ids(search=".*") == []


@slow
def test_the_order_of_the_source_takes_a_sites_files_one_after_the_other(audit, tmp_path):
    table = wide_rows(["a", "b", "c"]).assign(site=["north", "south"] * 60)
    table["ref"] = [f"r{number:03}" for number in range(120)]
    files = tmp_path / "january.csv", tmp_path / "march.csv"
    table[:60].to_csv(files[0], index=False)
    table[60:].to_csv(files[1], index=False)
    folder = audit(*files, "data.id=ref", "rounds=1", label="label", site="site")["out"]
    assert Client(folder, "north").ids(order="source") == table["ref"][::2].tolist()


@slow
def test_a_row_is_found_by_its_number_or_its_fingerprint(tables):
    page = Client(tables, "north")
    assert page.ids(search="row 1")[0] == "Row 1"
    fingerprint = pd.read_csv(tables / "sites/north/audit.csv").set_index("row")["id"][7]
    assert page.ids(search=fingerprint) == ["Row 7"]


@slow
def test_a_plan_counts_what_it_does_and_an_undo_restores_a_group(texts):
    page = Client(texts)
    first = page.rows(search="S0000")[0]
    page.answer(first, UNSURE)

    plan = page.read("group", search="S000", show="all", decision="keep")
    assert (len(plan["rows"]), plan["skipped"], plan["replaced"]) == (8, 2, 1)
    assert plan["outcomes"] == {"changed": 0, "kept": 8, "marked unsure": 0, "dropped": 0}
    assert page.read("figures")["decided"] == 1
    page.post("decisions", json=plan | {"in_group": True}).raise_for_status()

    kept = page.rows(search="S0000", show="all")[0]
    was_in_group = page.answer(kept, DROPPED).json()
    assert page.review.in_group.sum() == 7
    undo = {"rows": [kept["key"]], "answers": [kept["answer"]], "was": [DROPPED]}
    page.post("decisions", json=undo | {"in_group": was_in_group}).raise_for_status()
    assert page.review.in_group.sum() == 8

    plan = page.read("group", action="relabel", decision="accept")
    assert plan["outcomes"]["changed"] == len(plan["rows"]) > 30
    assert sum(pair["count"] for pair in plan["pairs"]) + plan["unlisted"] == len(plan["rows"])


@slow
def test_a_spreadsheet_and_the_page_keep_each_others_decisions(tables):
    page = Client(tables, "north")
    path = tables / "sites/north/audit.csv"
    first, second = page.rows(2)
    sheet = pd.read_csv(path, dtype=str).assign(remark="=mine")
    sheet.loc[sheet["row"] == str(number(first)), "decision"] = "Unsure"
    sheet.sort_values("given").to_csv(path, sep=";", index=False, encoding="utf-16")

    assert page.answer(first, 2).status_code == 409
    assert page.answer(second, 2).status_code == 200
    table = pd.read_csv(io.BytesIO(page.get("corrected").content))
    assert table["label"][number(second)] == "plain"

    stored = pd.read_csv(path).dropna(subset="decision").set_index("row")
    assert stored["decision"].to_dict() == {number(first): "unsure", number(second): "plain"}
    assert set(stored["remark"]) == {"'=mine"}


@slow
def test_a_mistyped_decision_is_named_and_not_overwritten(tables):
    page = Client(tables, "north")
    path = tables / "sites/north/audit.csv"
    row = page.rows(1)[0]
    pd.read_csv(path).assign(decision="kepe").to_csv(path, index=False)
    before = path.read_bytes()
    refused = page.answer(row, 0)
    assert (refused.status_code, path.read_bytes()) == (422, before)
    assert "Did you mean 'keep'" in refused.text


@slow
def test_nothing_is_served_without_the_token_or_to_another_host(tables):
    page = Client(tables)
    for path in ("/", "/rows/0", "/tokem/", "/tokem/rows/0", "/token/../audit.csv"):
        response = page.get(f"http://127.0.0.1{path}")
        assert (response.status_code, "token" in response.text) == (404, False)
    assert page.get("rows/0", headers={"Host": "rebound.test"}).status_code == 400
    assert "default-src 'self'" in page.get("").headers["Content-Security-Policy"]
    assert page.get("http://127.0.0.1/token").url == "http://127.0.0.1/token/"


@slow
def test_a_bad_request_is_refused_and_decides_nothing(tables):
    page = Client(tables)
    for path in ("rows/120", "rows/0/image", "group?decision=3", "sequence?show=some"):
        assert page.get(path).status_code in (400, 422)
    for rows, answers in [([0], [3]), ([0], [-4]), ([-1], [0]), ([120], [0]), ([0], [0, 1])]:
        change = {"rows": rows, "answers": answers, "was": [NO_LABEL]}
        assert page.post("decisions", json=change).status_code in (400, 422)
    assert page.read("figures")["decided"] == 0


@slow
def test_a_deployed_site_reviews_without_its_source_and_teaches_the_others(flower_apps, clinics):
    deployed = flower_apps(clinics)
    settings = "data.label=label", "rounds=2", "strategy.name=sift", "audit.all-rows=true"
    deployed.run(*settings)
    away = clinics["north"].rename(clinics["north"].with_suffix(".away"))
    page = Client(deployed.folder / "north")
    for row in page.rows(30):
        page.answer(row, number(row) % 3)
    away.rename(clinics["north"])

    deployed.out = deployed.out.with_name("second")
    result = deployed.run(*settings, "data.decisions=sites:runs/main", {"out": str(deployed.out)})

    assert "decisions taught the judge" in " ".join(result["notes"])
    assert [site["noise"]["basis"] for site in result["sites"]] == ["reviewed", *["visible"] * 2]
    assert Client(deployed.folder / "north").read("figures")["decided"] == 30


@slow
def test_what_cannot_be_reviewed_is_refused_with_its_cause(tables, run, tmp_path):
    taken = socket.create_server(("127.0.0.1", 0))
    with taken, pytest.raises(fedsift.InputError, match=r"--port.*cannot be used"):
        fedsift.review(tables, port=taken.getsockname()[1])
    with pytest.raises(fedsift.InputError, match="no site 'nort'"):
        fedsift.review(tables, "nort")
    with pytest.raises(fedsift.InputError, match="holds no audit"):
        fedsift.review(tmp_path)
    with pytest.raises(fedsift.InputError, match="your own tables or images"):
        fedsift.review(run("rounds=1", "data.limit=100")["out"])
    shutil.copy(tables / "model.json", tables / "sites/north/review.safetensors")
    with pytest.raises(fedsift.InputError, match="cannot be read"):
        fedsift.review(tables)


@slow
def test_a_texts_evidence_is_its_telling_words_and_its_like(texts):
    page = Client(texts, "north")
    row = page.rows(1, order="suspicion")[0]
    evidence = page.read(f"rows/{row['key']}/evidence")
    assert evidence["pair"] == [*row["given"], row["suggested"]]
    assert evidence["signs"][0]["value"].strip("“”") in row["preview"].split()
    assert row["suggested"] in [other["suggested"] for other in evidence["similar"]]


def test_the_reasons_are_counted_on_the_other_rows():
    ill = np.arange(40) < 20
    texts = np.where(np.arange(40) < 15, "High fever today", "a walk today")
    costs = np.where(ill, 1304210.95, 20)
    cells = pa.table({"Note": texts, "cost": costs, "ward": ["x", "y"] * 20})
    signs = SignIndex(cells, {"note": "words", "cost": "number", "ward": "category"})
    found = signs.most_distinctive(0, np.column_stack([ill, ~ill]))
    assert [(sign.column, sign.value) for sign in found] == [
        ("cost", "1304210.95"),
        ("Note", "“high”"),
        ("Note", "“fever”"),
    ]
    assert found[1].shares == pytest.approx([14 / 19, 0])
    assert similar_rows(np.array([[5.0], [1], [4], [9]]), 0).tolist() == [2, 1, 3]


def test_a_text_without_known_words_is_similar_to_none():
    texts = np.array([[1.0, 0], [0, 0], [0, 1]])
    assert similar_rows(texts, 0).tolist() == [2]
    assert similar_rows(texts, 1).tolist() == []
