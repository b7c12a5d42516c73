"""Decisions in audit.csv are applied to their rows, and carried on to the next audit."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file
from sklearn.metrics import roc_auc_score

import fedsift


def decide(result, choose, answer, sites=None):
    """Write `answer(rows)` for the rows that `choose(rows)` marks, in each site's file."""
    for path in Path(result["out"]).glob("sites/*/audit.csv"):
        if sites is None or path.parent.name in sites:
            rows = pd.read_csv(path, dtype={"decision": str})
            rows.assign(decision=pd.Series(answer(rows)).where(choose(rows))).to_csv(
                path, index=False
            )
    return f"data.decisions={result['out']}"


def truthfully(table):
    return lambda rows: table["truth"].to_numpy()[rows["row"]]


def test_noise_that_follows_the_features_is_hidden_until_a_review(audit, habitual, by_row):
    table, wrong = habitual, (habitual["label"] != habitual["truth"]).to_numpy()
    settings = {"label": "label", "site": "site", "data.true-label": "truth", "rounds": 15}
    first = audit(table, **settings)
    assert first["noise"]["basis"] == "visible"
    assert first["noise"]["low"] <= first["noise"]["estimate"] < wrong.mean() / 3
    assert first["noise"]["high"] is None

    decided = decide(first, lambda rows: rows["ask"] <= 70, truthfully(table), sites="pq")
    second = audit(table, decided, **settings)

    rows, unreviewed = by_row(second), (table["site"] == "r").to_numpy()
    assert roc_auc_score(wrong[unreviewed], rows["suspicion"][unreviewed]) > 0.95
    assert second["accuracy"] > first["accuracy"] + 0.1
    relabelled = rows["action"] == "relabel"
    assert (rows["suggested"] == table["truth"])[relabelled].mean() > 0.9
    assert [site["noise"]["basis"] for site in second["sites"]] == ["reviewed"] * 2 + ["visible"]
    for site in (*second["sites"][:2], second | second["labels"]):
        assert site["noise"]["low"] < site["wrong_before"] < site["noise"]["high"]
    coming = wrong[unreviewed & (rows["ask"] <= 50).fillna(False).to_numpy(bool)].sum()
    assert second["sites"][2]["next_finds"] == pytest.approx(coming, abs=9)
    assert "95% interval" in Path(second["out"], "report.html").read_text()


def test_a_score_on_noisy_test_labels_says_so_and_is_corrected(audit, habitual):
    table, settings = habitual.drop(columns="truth"), {"label": "label", "site": "site"}
    first = audit(table, "data.test-fraction=0.4", **settings)
    assert (first["test_labels"], first.get("accuracy_reviewed")) == ("given", None)
    assert "against the given labels" in Path(first["out"], "report.html").read_text()

    decided = decide(first, lambda rows: rows["ask"] <= 90, truthfully(habitual))
    second = audit(table, decided, "data.test-fraction=0.4", **settings, rounds=15)

    truly = (fedsift.load(second["out"]).predict(table)["predicted"] == habitual["truth"]).mean()
    reviewed = second["accuracy_reviewed"]
    assert second["accuracy"] < reviewed["low"] < truly < reviewed["high"] + 0.01


def test_deciding_only_on_the_top_suspects_does_not_hide_the_rest(audit, blobs, by_row):
    table = blobs(["a", "b"] * 500)
    table = table.assign(truth=table["label"], site=np.repeat(list("pqrst"), 200))
    table.loc[::10, "label"], table.loc[5::10, "label"] = "b", "a"
    settings = {"label": "label", "site": "site", "data.true-label": "truth"}
    decided = decide(audit(table, **settings), lambda rows: rows.index < 10, truthfully(table))

    result = audit(table, decided, **settings)

    assert result["noise"]["estimate"] is None  # two classes, and the same noise everywhere
    assert result["noise"]["basis"] == "visible"
    rows = by_row(result)
    assert (rows["action"] != "keep").sum() == pytest.approx(150, abs=10)
    assert rows["ask"].count() == 950


def test_under_row_privacy_a_sites_decisions_teach_only_itself(audit, habitual, saved, by_row):
    source, wrong = saved(habitual)["data.path"], habitual["label"] != habitual["truth"]
    private = "privacy.epsilon=50", "privacy.unit=row", f"privacy.public={source}"
    settings = *private, "data.drop=truth", "privacy.transcript=true"
    first = audit(source, *settings, label="label", site="site")
    decided = decide(first, lambda rows: rows["ask"] <= 100, truthfully(habitual), sites="p")

    second = audit(source, *settings, decided, label="label", site="site")

    rows = by_row(second).query("decision == ''")
    found = rows["suspicion"][wrong].groupby(rows["site"]).mean()
    assert found["p"] > 0.4 > found["r"]
    sent = [sorted(p.name for p in Path(r["out"]).glob("sites/p/sent/*")) for r in (first, second)]
    assert sent[0] == sent[1]


CHANGES = {
    "sorted": lambda table: table.sort_values("x3"),
    "deleted": lambda table: table[1:],
    "inserted": lambda table: pd.concat([table[:2].assign(x0=[0.1, 0.2], ref=["n", "m"]), table]),
    "columns": lambda table: table.iloc[:, ::-1].rename(columns=str.upper),
}


@pytest.fixture
def patients(audit, blobs, saved):
    """Audit a table and decide on row 5. Return a function that audits a changed table."""
    table = blobs(["a", "b"] * 40).assign(ref=[f"{n:03}" for n in range(80)])

    def again(change, *settings, answer="a"):
        first = audit(saved(table)["data.path"], *settings, label="label")
        decided = decide(first, lambda rows: rows["row"] == 5, lambda rows: [answer] * len(rows))
        changed = change(table.copy())
        result = audit(saved(changed)["data.path"], decided, *settings, label="label")
        rows = fedsift.load(result["out"]).audits().query("decision != ''")
        return changed.rename(columns=str.lower)["ref"].iloc[rows["row"]].tolist(), result

    return again


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("settings", [[], ["data.id=ref"]], ids=["fingerprint", "id"])
def test_a_decision_follows_its_row(patients, change, settings):
    assert patients(CHANGES[change], *settings)[0] == ["005"]


def test_an_audit_files_header_may_be_in_any_case(audit, blobs, by_row):
    table = blobs(["a", "b"] * 40)
    first = audit(table, label="label")
    decided = decide(first, lambda rows: rows["row"] == 5, lambda rows: ["a"] * len(rows))
    for path in Path(first["out"]).glob("sites/*/audit.csv"):
        pd.read_csv(path, dtype=str).rename(columns=str.upper).to_csv(path, index=False)
    assert by_row(audit(table[2:], decided, label="label"))["decision"].iloc[3] == "a"


def test_a_changed_cell_is_followed_only_by_an_id(patients):
    def edited(table):
        table.loc[5, "x2"] += 1
        return table

    assert patients(edited, "data.id=ref")[0] == ["005"]
    with pytest.raises(fedsift.InputError, match=r"no longer has the decided row.*was row 5"):
        patients(edited)
    with pytest.raises(fedsift.InputError, match="no longer has the decided row"):
        patients(lambda table: table.drop(5), "data.id=ref")


def test_a_dropped_row_leaves_the_corrected_table(patients):
    refs, result = patients(lambda table: table, answer="drop")
    files = Path(result["out"]).glob("sites/*/corrected.csv")
    corrected = pd.concat(pd.read_csv(path, dtype=str) for path in files)
    assert (refs, len(corrected), "005" in set(corrected["ref"])) == (["005"], 79, False)


@pytest.mark.parametrize(("ids", "message"), [(["1", "1"], "repeats '1'"), (["1", ""], "is empty")])
def test_an_id_must_name_one_row(audit, blobs, ids, message):
    table = blobs(["a", "b"] * 20).assign(ref=[*ids, *map(str, range(2, 40))])
    with pytest.raises(fedsift.InputError, match=message):
        audit(table, "data.id=ref", label="label")


def test_fingerprints_stay_as_users_files_have_them(audit, by_row):
    table = pd.read_csv(io.StringIO("size,ward,label\n1.5,east,a\n2,,b\n2,,a\n7,west,b\n"))
    rows = by_row(audit(table, "data.test-fraction=0", "sites.count=1", label="label"))
    assert rows["id"].tolist() == [
        "r7b029cbb8de953ad",
        "ra699501ca973c750-1of2",
        "ra699501ca973c750-2of2",
        "r48ced31489c8cb3e",
    ]


def test_decisions_are_fixed_and_carried_on(audit, flipped, saved, by_row):
    source = saved(flipped[0])["data.path"]
    first = audit(source, label="label", site="site")
    path = Path(first["out"], "sites/c/audit.csv")
    rows = pd.read_csv(path, dtype=str).set_index("row")
    assert rows.loc[["240", "246"], "suggested"].tolist() == ["cat", "cat"]
    rows.loc[["240", "246", "359"], "decision"] = ["Keep", "accept", " CAT"]
    rows.sample(frac=1, random_state=0).to_csv(path, sep=";", encoding="utf-8-sig")

    second = audit(source, f"data.decisions={first['out']}", label="label", site="site", rounds=12)
    third = audit(source, f"data.decisions={second['out']}", label="label", site="site")

    for result in (second, third):
        decided = by_row(result).query("decision != ''")
        assert decided["suggested"].to_dict() == {240: "dog", 246: "cat", 359: "cat"}
        assert (
            decided[["action", "confidence", "suspicion"]].to_numpy().tolist()
            == [["keep", 1, 0]] * 3
        )
        corrected = pd.read_csv(Path(result["out"], "sites/c/corrected.csv"))
        assert corrected["label"][[0, 6, 119]].tolist() == ["dog", "cat", "cat"]


def test_the_corrector_leaves_decided_labels_alone(audit, flipped, tmp_path):
    table, wrong = flipped
    lines = "".join(f"{row},dog,cat,keep\n" for row in np.flatnonzero(wrong))
    (tmp_path / "audit.csv").write_text("row,given,suggested,decision\n" + lines)
    kept = []
    for decisions in ("", tmp_path):
        settings = f"data.decisions={decisions}", "data.test-fraction=0", "strategy.guard=false"
        result = audit(table, *settings, label="label", site="site", rounds=12)
        state = load_file(Path(result["out"], "sites/c/state.safetensors"))
        labels = state.get("labels")  # without a change, there are none
        kept.append(1 if labels is None else (labels[wrong[240:]] == 1).mean())
    assert kept[0] < 0.5
    assert kept[1] == 1


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("0,cat,dog,dgo", "no class.*Did you mean 'dog'"),
        ("0,eel,dog,accept", "the label was 'eel', but the data now has 'cat'"),
        ("999,cat,dog,keep", "the data has no row 999"),
        ("0,cat,dog,", "holds no decision"),
    ],
)
def test_unfit_decisions_are_refused(audit, flipped, tmp_path, line, message):
    (tmp_path / "audit.csv").write_text(f"row,given,suggested,decision\n{line}\n")
    with pytest.raises(fedsift.InputError, match=message):
        audit(flipped[0], f"data.decisions={tmp_path}/audit.csv", label="label")
