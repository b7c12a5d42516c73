"""A decision finds its row in a table that has changed, or the run is refused."""

from pathlib import Path

import pandas as pd
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import fedsift
from fedsift.data.decisions.row_matching import NOT_FOUND
from fedsift.data.decisions.twins import Twin, follow_twins
from tests.data.decisions.study import (
    QUICK,
    Study,
    patients,
    read,
    read_plain,
)


@pytest.fixture(params=["data.id=ref", "data.drop=ref"], ids=["id", "fingerprint"])
def study(request, tmp_path):
    return Study(tmp_path, request.param)


@pytest.mark.slow
@pytest.mark.parametrize("word", ["drop", "unsure"])
def test_a_row_without_a_new_class_may_be_deleted_but_not_changed(tmp_path, word):
    study = Study(tmp_path, "data.drop=ref")
    study.type("p10", word)
    study.type("007", word)  # one of a pair
    table = study.table
    changes = {
        "edited": table.assign(x0=table["x0"].mask(table["ref"] == "p10", 9)),
        "copied": pd.concat([table, table[10:11]]),
        "its twin deleted": table.drop(index=1),
    }
    for study.table in changes.values():
        with pytest.raises(fedsift.InputError, match="no longer has the decided row"):
            study.run()
    study.table = table.drop(index=[0, 10])
    study.run()
    assert "2 decisions to drop a row" in " ".join(fedsift.load(study.out).result["notes"])


@pytest.mark.slow
def test_a_decision_is_not_taken_for_another_files_row_of_the_same_id(audit, tmp_path):
    table = patients().assign(ref=[*range(24)] * 2)
    for name, rows in table.groupby("site"):
        rows.drop(columns="site").to_csv(tmp_path / f"{name}.csv", index=False)
    north, south = tmp_path / "north.csv", tmp_path / "south.csv"
    first = audit(north, south, *QUICK, "data.id=ref")["out"]
    rows = read(path := Path(first, "sites/south/audit.csv"))
    rows.assign(decision=["drop", *[""] * 23]).to_csv(path, index=False)
    again = *QUICK, "data.id=ref", f"data.decisions={first}"

    alone = fedsift.load(audit(north, *again)["out"]).audits()
    assert set(alone["decision"]) == {""}
    for files in ([north, south.rename(tmp_path / "east.csv")], [tmp_path / "east.csv"]):
        with pytest.raises(fedsift.InputError, match=r"no longer has .* in south\.csv"):
            audit(*files, *again)


@pytest.mark.slow
def test_decisions_on_held_out_rows_pass_through_a_run_that_lists_only_training_rows(study):
    for ref in study.table["ref"][8:32]:
        study.type(ref, "unsure" if ref.endswith("0") else "b")
    study.run("audit.all-rows=false")
    assert 24 < len(fedsift.load(study.out).audits()) < 48
    study.assert_applied()


def test_a_partition_that_leaves_a_decided_row_out_is_refused(audit):
    table = patients().drop(columns="site")
    first = audit(table, *QUICK)["out"]
    for path in Path(first).glob("sites/*/audit.csv"):
        read(path).assign(decision="keep").to_csv(path, index=False)
    partition = {"partition": [list(range(20)), list(range(20, 40))]}
    with pytest.raises(fedsift.InputError, match="decided rows are at no site"):
        audit(table, *QUICK, f"data.decisions={first}", sites=partition)


@pytest.mark.slow
def test_a_decision_stays_with_one_of_two_equal_rows(study):
    study.type("007", "b")  # its twin has that label already
    study.type("1.1", "drop")
    study.table = study.table[::-1]
    study.run()
    study.assert_applied()


@pytest.mark.slow
@settings(max_examples=200, suppress_health_check=list(HealthCheck), phases=[Phase.generate])
@given(
    st.lists(st.tuples(st.sampled_from("abc"), st.booleans()), min_size=2, max_size=6), st.data()
)
def test_equal_rows_in_any_order_keep_their_decisions(rows, data):
    """Each decided row gets the class z, which the source may have been given since."""
    listed = [Twin(n, label, "z" if decided else None) for n, (label, decided) in enumerate(rows)]
    corrected = data.draw(st.booleans())
    labels = ["z" if decided and corrected else label for label, decided in rows]
    now = dict(enumerate(data.draw(st.permutations(labels))))

    moves = follow_twins(listed, now)

    assert NOT_FOUND not in moves.values()
    assert len(set(moves.values())) == len(moves) == sum(decided for _, decided in rows)
    assert all(now[new] == labels[old] for old, new in moves.items())


@pytest.mark.slow
def test_the_decisions_of_a_check_feed_a_run_on_several_files(audit, tmp_path):
    files = {name: tmp_path / f"{name}.csv" for name in ("north", "south")}
    for name, rows in patients().groupby("site"):
        rows.drop(columns=["site", "ref"]).to_csv(files[name], index=False)
    checked = fedsift.load(audit(files["north"], *QUICK)["out"]).check(files["south"])
    checked.assign(decision=["drop", *[""] * 23]).to_csv(tmp_path / "checked.csv", index=False)
    result = audit(*files.values(), *QUICK, f"data.decisions={tmp_path / 'checked.csv'}")
    decided = fedsift.load(result["out"]).audits().query("decision != ''")
    assert decided[["site", "row"]].to_numpy().tolist() == [["south", checked["row"][0]]]


@pytest.mark.slow
def test_a_corrected_table_can_be_the_source_again_and_again(tmp_path):
    study = Study(tmp_path, "data.drop=ref", table=patients(["+ve", "-ve", "'tis"]))
    study.type("p10", "+ve")
    texts = []
    for _ in range(3):
        study.run()
        study.table = pd.concat(map(read_plain, sorted(study.out.glob("sites/*/corrected.csv"))))
        texts.append(set(study.table["label"]))
        assert study.decisions() == {"p10": "+ve"}
    assert texts == [{"'+ve", "'-ve", "'tis"}] * 3
