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
from fedsift.reviewing.reasons import SignIndex, similar_rows
from fedsift.reviewing.review import Review
from fedsift.reviewing.server import create_app


def client(folder, site=None):
    return TestClient(create_app(Review(Path(folder), site), "token"), "http://127.0.0.1/token/")


def answer(page, row, number):
    return page.post(
        f"rows/{row['at']}/{row['place']}", json={"answer": number, "was": row["answer"]}
    )


def queue(page, **filters):
    return page.get("rows", params=filters).json()["rows"]


@pytest.fixture
def out(audit, blobs):
    table = blobs(list("abc") * 40).assign(site=np.repeat(["p", "q"], 60))
    table.loc[:29:6, "label"] = "b"
    return Path(audit(table, label="label", site="site")["out"])


@pytest.mark.slow
def test_learning_on_the_page_finds_hidden_noise_and_the_next_run_agrees(audit, habitual, by_row):
    settings = {"label": "label", "site": "site", "data.true-label": "truth"}
    page = client(folder := audit(habitual, **settings)["out"])
    for _ in range(3):
        for row in queue(page):
            answer(page, row, "abc".index(habitual["truth"][row["row"]])).raise_for_status()
        taught = page.post("learn").json()["taught"]

    state, rows = page.get("rows").json(), by_row({"out": folder})
    left = (rows["given"] != habitual["truth"]).mean()
    assert (taught, state["decided"], state["unlearned"]) == (150, 150, 0)
    assert state["noise"]["low"] < left < state["noise"]["high"] < state["noise"]["low"] + 0.2
    assert (rows["action"] != "keep")[rows["given"] != habitual["truth"]].mean() > 0.7
    again = audit(habitual, f"data.decisions={folder}", **settings)["noise"]
    assert again["estimate"] == pytest.approx(state["noise"]["estimate"], abs=0.04)


@pytest.mark.slow
def test_the_download_has_the_decisions_in_the_sources_order(out):
    page = client(out)
    rows = {row["row"]: row for start in (0, 50, 100) for row in queue(page, start=start)}
    for number, decision in {1: 2, 61: DROPPED, 0: UNSURE}.items():
        answer(page, rows[number], decision)
    table = pd.read_csv(io.BytesIO(page.get("corrected").content))
    assert table["site"].tolist() == ["p"] * 60 + ["q"] * 59
    assert table["label"][[0, 1, 6, 61]].tolist() == ["b", "c", "b", "c"]


@pytest.mark.slow
def test_a_spreadsheet_and_the_page_keep_each_others_decisions(out):
    page, path = client(out, "p"), out / "sites/p/audit.csv"
    first, second = queue(page)[:2]
    sheet = pd.read_csv(path, dtype=str).assign(remark="=mine")
    sheet.loc[sheet["row"] == str(first["row"]), "decision"] = "Keep"
    sheet.sort_values("given").to_csv(path, sep=";", index=False, encoding="utf-16")

    assert (answer(page, first, 2).status_code, answer(page, second, 2).status_code) == (409, 200)
    page.post("learn")

    stored = pd.read_csv(path).dropna(subset="decision").set_index("row")
    assert stored["decision"].to_dict() == {first["row"]: first["original"], second["row"]: "c"}
    assert set(stored["remark"]) == {"'=mine"}


@pytest.mark.slow
def test_a_mistyped_decision_is_named_and_not_overwritten(out):
    page, path = client(out, "p"), out / "sites/p/audit.csv"
    row = queue(page)[0]
    pd.read_csv(path).assign(decision="kepe").to_csv(path, index=False)
    before = path.read_bytes()
    refused = answer(page, row, 0)
    assert (refused.status_code, path.read_bytes()) == (422, before)
    assert "Did you mean 'keep'" in refused.text


@pytest.mark.slow
def test_a_decision_that_cannot_be_written_is_not_acknowledged(out, monkeypatch):
    page = client(out)
    row = queue(page)[0]

    def full(*_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("os.fsync", full)
        refused = answer(page, row, 0)
    assert (refused.status_code, "No space left" in refused.text) == (500, True)
    assert page.get("rows").json()["decided"] == 0


@pytest.mark.slow
def test_nothing_is_served_without_the_token_or_to_another_host(out):
    page = client(out)
    for path in ("/", "/rows", "/tokem/rows", "/token/../audit.csv", "rows/9/0", "rows/0/999"):
        assert page.get(f"http://127.0.0.1{path}" if path[0] == "/" else path).status_code == 404
    assert page.get("rows", headers={"Host": "rebound.test"}).status_code == 400
    assert "default-src 'self'" in page.get("").headers["Content-Security-Policy"]
    for body in ({"answer": 3, "was": -1}, {"answer": -4, "was": -1}, {}):
        assert page.post("rows/0/0", json=body).status_code == 400


@pytest.mark.slow
def test_a_deployed_site_reviews_without_its_source_and_teaches_the_others(flower_apps, clinics):
    deployed = flower_apps(clinics)
    settings = "data.label=label", "rounds=2", "strategy.name=sift", "audit.all-rows=true"
    deployed.run(*settings)
    away = clinics["north"].rename(clinics["north"].with_suffix(".away"))
    page = client(deployed.folder / "north")
    for row in queue(page)[:30]:
        answer(page, row, row["row"] % 3)
    away.rename(clinics["north"])

    deployed.out = deployed.out.with_name("second")
    result = deployed.run(*settings, "data.decisions=sites:runs/main", {"out": str(deployed.out)})

    assert "decisions taught the judge" in " ".join(result["notes"])
    assert [site["noise"]["basis"] for site in result["sites"]] == ["reviewed", *["visible"] * 2]
    assert client(deployed.folder / "north").get("rows").json()["decided"] == 30


@pytest.mark.slow
def test_what_cannot_be_reviewed_is_refused_with_its_cause(out, run, tmp_path):
    taken = socket.create_server(("127.0.0.1", 0))
    with taken, pytest.raises(fedsift.InputError, match=r"--port.*cannot be used"):
        fedsift.review(out, port=taken.getsockname()[1])
    with pytest.raises(fedsift.InputError, match="no site 'pp'"):
        fedsift.review(out, "pp")
    with pytest.raises(fedsift.InputError, match="holds no audit"):
        fedsift.review(tmp_path)
    with pytest.raises(fedsift.InputError, match="your own tables or images"):
        fedsift.review(run("rounds=1", "data.limit=100")["out"])
    shutil.copy(out / "model.json", out / "sites/p/review.safetensors")
    with pytest.raises(fedsift.InputError, match="cannot be read"):
        fedsift.review(out)


def test_the_reasons_are_counted_on_the_other_rows():
    ill = np.arange(40) < 20
    texts = np.where(np.arange(40) < 15, "High fever today", "a walk today")
    cells = pa.table({"Note": texts, "age": np.where(ill, 80, 20), "ward": ["x", "y"] * 20})
    signs = SignIndex(cells, {"note": "words", "age": "number", "ward": "category"})
    found = signs.most_distinctive(0, np.column_stack([ill, ~ill]))
    assert [(sign.column, sign.value) for sign in found] == [
        ("age", "80"),
        ("Note", "“high”"),
        ("Note", "“fever”"),
    ]
    assert found[1].shares == pytest.approx([14 / 19, 0])
    assert similar_rows(np.array([[5.0], [1], [4], [9]]), 0).tolist() == [2, 1, 3]
