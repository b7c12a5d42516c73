"""corrected.csv keeps a site's own header and its spelling of the labels."""

from pathlib import Path

import pandas as pd
import pytest

import fedsift

pytestmark = pytest.mark.slow


def corrected(result, site):
    path = Path(result["out"], "sites", site, "corrected.csv")
    return pd.read_csv(path, dtype=str, keep_default_na=False)


def test_labels_go_out_as_they_came_in_and_decisions_find_them(audit, flipped, tmp_path):
    table, _ = flipped
    codes = {"cat": "250.00", "dog": "NA", "eel": "401.9"}
    table.assign(label=table["label"].map(codes)).to_csv(path := tmp_path / "a.csv", index=False)
    keys = {"label": "label", "site": "site", "data": {"missing": "[]"}}
    result = audit(path, **keys)
    assert set(result["classes"]) == {*codes.values()}
    assert set(corrected(result, "c")["label"]) == {*codes.values()}
    rows = pd.read_csv(own := Path(result["out"], "sites/c/audit.csv"), dtype=str, na_filter=False)
    rows.assign(decision=["NA", "250", *[""] * 118]).to_csv(own, index=False)  # as Excel saves it
    second = audit(path, f"data.decisions={own}", **keys)
    again = fedsift.load(second["out"]).audits()
    assert corrected(second, "c")["label"][int(rows["row"][1]) - 240] == "250.00"
    assert sorted(again.query("decision != ''")["given"]) == ["250.00", "NA"]


def test_a_site_keeps_its_own_spelling_and_its_header(audit, blobs, tmp_path):
    for seed, (name, words) in enumerate({"a": "no yes", "b": "no yes", "c": "0 1"}.items()):
        rows = blobs(words.split() * 40, seed)
        rows.loc[0, "label"] = ""
        rows.rename(columns={"x5": "x4"}).to_csv(tmp_path / f"{name}.csv", index=False)
    result = audit(tmp_path, label="label")
    assert result["classes"] == ["no", "yes"]
    assert corrected(result, "c")["label"][0] == "0"
    assert Path(result["out"], "sites/c/corrected.csv").read_text().startswith("x0,x1,x2,x3,x4,x4,")
    assert corrected(result, "a")["label"][0] == "no"
