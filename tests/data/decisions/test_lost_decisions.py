"""A decision is applied to its row, or the run is refused. Nothing fedsift writes replaces one."""

import tempfile
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import fedsift
from fedsift.core.decisions import DROPPED, UNSURE
from fedsift.data.decisions.row_matching import NOT_FOUND
from fedsift.data.decisions.spreadsheets import Spellings
from fedsift.data.decisions.twins import Twin, follow_twins
from fedsift.engines.site_files import files_to_send, store_returned_files
from fedsift.engines.worker import Worker
from fedsift.messages import Call
from fedsift.reviewing.review import Review
from fedsift.store.audit_file import Conflict
from fedsift.store.run_folder import RunFolder

QUICK = ["engine=local", "rounds=1", "strategy.name=fedavg", "audit.judge=model", "model.hidden=4"]
QUICK += ["audit.alone=false", "data.label=label"]
LONG_IDS = ["1234567890123456789", "1234567890123456790"]
FRAGILE_IDS = ["007", "7", "1.10", "1.1", "1e5", "100000", *LONG_IDS]


def patients(classes=("a", "b", "c")):
    """Return 48 rows at two sites. The first rows come in pairs that differ only in the label."""
    rng = np.random.default_rng(0)
    labels = np.arange(48) % 3
    table = pd.DataFrame((3 * np.eye(3)[labels] + rng.normal(size=(48, 3))).round(2))
    table.iloc[1:8:2] = table.iloc[0:8:2].to_numpy()
    return table.add_prefix("x").assign(
        ref=[*FRAGILE_IDS, *(f"p{n}" for n in range(8, 48))],
        site=np.repeat(["north", "south"], 24),
        label=np.array(classes)[labels],
    )


def as_spreadsheet_saves(cell):
    try:
        return f"{float(cell):.15g}"
    except ValueError:
        return cell


def read(path):
    if path.suffix == ".xlsx":
        return pd.read_excel(path, dtype=str, keep_default_na=False)
    encoding = "utf-16" if path.read_bytes().startswith(b"\xff\xfe") else "utf-8-sig"
    separator = "," if path.read_text(encoding).startswith("row,") else ";"
    return pd.read_csv(path, dtype=str, keep_default_na=False, sep=separator, encoding=encoding)


SAVES = {
    "plain": lambda rows, path: rows.to_csv(path, index=False),
    "numbers": lambda rows, path: rows.map(as_spreadsheet_saves).to_csv(path, index=False),
    "semicolons": lambda rows, path: rows.replace(r"^(\d)\.(\d+)$", r"\1,\2", regex=True).to_csv(
        path, index=False, sep=";", encoding="utf-8-sig"
    ),
    "utf-16": lambda rows, path: rows[::-1].to_csv(path, index=False, sep=";", encoding="utf-16"),
    "workbook": lambda rows, path: rows.map(as_spreadsheet_saves).to_excel(
        path.with_suffix(".xlsx"), index=False
    ),
}


@contextmanager
def full_disk():
    """Fail a run after its audit files, and before result.json."""
    failure = OSError(28, "No space left on device")
    with patch.object(RunFolder, "write_result", side_effect=failure), suppress(OSError):
        yield


class Study:
    """A table that is audited again and again, and the decisions that a person has made on it."""

    def __init__(self, folder, *settings, table=None):
        self.folder, self.settings = Path(folder), ["data.site=site", *settings]
        self.table = patients() if table is None else table
        self.expected = {}  # by ref
        self.runs = 0
        self.out = None
        self.run()

    def run(self, *settings, killed=False):
        """Train on the table as it stands, with the last run's decisions."""
        self.table.to_csv(self.folder / "rows.csv", index=False)
        words = [*QUICK, *self.settings, "audit.all-rows=true", *settings]
        words += [f"data.path={self.folder / 'rows.csv'}"]
        words += [f"data.decisions={self.out}"] if self.expected else []
        self.runs += 1
        out = self.folder / f"run-{self.runs}"
        with full_disk() if killed else nullcontext():
            fedsift.run(*words, out=out)
        self.out, self.audited = out, self.table.copy()

    def resume(self):
        self.audited.to_csv(self.folder / "rows.csv", index=False)
        fedsift.run(out=self.out, resume=True)

    def path(self, ref):
        site = self.audited.set_index("ref").loc[ref, "site"]
        return self.out / "sites" / site / "audit.csv"

    def type(self, ref, word, save="plain", meaning=None):
        """Write a decision in a spreadsheet, if the audit lists the row."""
        path, number = self.path(ref), str(self.audited["ref"].tolist().index(ref))
        workbook = path.with_suffix(".xlsx")
        rows = read(workbook if save == "workbook" and workbook.exists() else path)
        if (rows["row"] == number).any():
            rows.loc[rows["row"] == number, "decision"] = word
            SAVES[save](rows, path)
            self.expected[ref] = meaning or word

    def click(self, ref, word):
        """Decide on the review page, if the audit lists the row."""
        (site,) = Review(self.out, self.path(ref).parent.name).sites
        number = self.audited["ref"].tolist().index(ref)
        answer = {"drop": DROPPED, "unsure": UNSURE}.get(word) or site.classes.index(word)
        for place in np.flatnonzero(site.stored.site.rows == number):
            site.decide({int(place): answer})
            self.expected[ref] = word

    def decisions(self):
        rows = fedsift.load(self.out).audits().query("decision != ''")
        return dict(zip(self.audited["ref"].iloc[rows["row"]], rows["decision"], strict=True))

    def corrected(self):
        files = self.out.glob("sites/*/corrected.csv")
        return pd.concat(map(read_plain, files)).set_index("ref")["label"].to_dict()

    def assert_applied(self):
        assert self.decisions() == self.expected
        corrected, given = self.corrected(), self.audited.set_index("ref")["label"]
        for ref, word in self.expected.items():
            assert corrected.get(ref) == {"drop": None, "unsure": given[ref]}.get(word, word)


def read_plain(path):
    return pd.read_csv(path, dtype=str, keep_default_na=False)


@pytest.fixture(params=["data.id=ref", "data.drop=ref"], ids=["id", "fingerprint"])
def study(request, tmp_path):
    return Study(tmp_path, request.param)


@pytest.mark.parametrize("seed", range(6))
def test_no_chain_of_reviews_saves_edits_and_kills_loses_a_decision(tmp_path, seed):
    rng = np.random.default_rng(seed)
    by_id = bool(seed % 2)
    study = Study(tmp_path, "data.id=ref" if by_id else "data.drop=ref")
    waiting = [*rng.permutation(FRAGILE_IDS), *rng.permutation(study.table["ref"][8:])]

    def review():
        for _ in range(3):
            ref, word = str(waiting.pop(0)), str(rng.choice([*"abc", "drop", "unsure"]))
            if rng.random() < 0.4:
                study.click(ref, word)
            else:
                study.type(ref, word, rng.choice(list(SAVES)))
            if rng.random() < 0.2:
                Review(study.out).learn()

    for _ in range(3):
        review()
        study.table = study.table.sample(frac=1, random_state=rng).reset_index(drop=True)
        unedited = study.table.copy()
        edited = str(rng.choice(list(study.expected)))
        study.table.loc[study.table["ref"] == edited, "x0"] += 1
        if not by_id:
            with pytest.raises(fedsift.InputError, match="no longer has the decided row"):
                study.run()
            study.table = unedited

        killed = rng.random() < 0.5
        study.run(f"audit.all-rows={rng.random() < 0.5}", killed=killed)
        if killed:
            review()
            study.resume()
        study.assert_applied()


@pytest.mark.parametrize("save", SAVES)
def test_resuming_keeps_what_was_decided_after_the_disk_filled(tmp_path, save):
    study = Study(tmp_path, "data.drop=ref", "data.true-label=truth", table=with_truth())
    study.run(killed=True)
    assert not (study.out / "result.json").exists()
    study.type("p10", "drop", save)
    study.type("p30", "b", save)
    study.resume()
    study.assert_applied()


def test_a_worker_that_cannot_see_the_run_folder_keeps_them_too(tmp_path):
    study = Study(tmp_path, "data.drop=ref")
    study.run(killed=True)
    study.type("p10", "drop", "workbook")
    study.type("p11", "a", "semicolons")
    folder, at_once = RunFolder(study.out, ["north", "south"]), Worker.handle
    meanwhile = [lambda: study.type("p12", "b")]

    def as_on_a_cluster(worker, message):
        call = Call.from_record(message.content)
        sent = files_to_send(folder, call)
        with patch.object(Worker, "handle", at_once):
            reply, files = worker.handle_remote(message, sent)
        if call.task == "audit" and meanwhile:
            meanwhile.pop()()
        store_returned_files(folder, call, sent, files)
        return reply

    with patch.object(Worker, "handle", as_on_a_cluster):
        with pytest.raises(fedsift.RunError, match="changed while the run went on"):
            study.resume()
        study.resume()
    study.assert_applied()


def with_truth():
    return patients().assign(truth=lambda table: table["label"])


def test_resuming_stops_at_a_mistyped_decision_and_keeps_remarks(tmp_path):
    study = Study(tmp_path, "data.drop=ref")
    study.run(killed=True)
    study.type("p10", "dorp")
    path = study.path("p10")
    before = path.read_bytes()
    with pytest.raises(fedsift.RunError, match="Did you mean 'drop'"):
        study.resume()
    assert path.read_bytes() == before

    read(path).assign(decision="", remark="1.0, NA").to_csv(path, index=False)
    study.resume()
    assert set(read(path)["remark"]) == {"1.0, NA"}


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


def test_a_decision_stays_with_one_of_two_equal_rows(study):
    study.type("007", "b")  # its twin has that label already
    study.type("1.1", "drop")
    study.table = study.table[::-1]
    study.run()
    study.assert_applied()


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


@pytest.mark.parametrize("ref", FRAGILE_IDS)
def test_ids_that_a_spreadsheet_makes_equal_are_told_apart_or_refused(ref):
    with tempfile.TemporaryDirectory() as folder:
        study = Study(folder, "data.id=ref", table=patients().assign(label=["a", "b"] * 24))
        study.type(ref, "drop", "numbers")
        path, first = study.path(ref), study.out
        study.run()
        study.assert_applied()

        read(path).drop(columns="id_hash").to_csv(path, index=False)  # as earlier releases wrote
        study.out = first
        with pytest.raises(fedsift.InputError, match=r"could be several rows|no longer has"):
            study.run()


def test_classes_that_a_spreadsheet_makes_equal_are_told_apart_or_refused(tmp_path):
    table = patients(["250.10", "250.1", "401.90"])
    study = Study(tmp_path, "data.drop=ref", "data.label-kind=classes", table=table)
    study.click("p10", "250.10")
    study.click("p9", "250.1")
    study.type("p12", "keep", "numbers", meaning="250.10")
    study.type("p13", "401.90", "numbers")
    study.type("p14", "[250.10]", "numbers", meaning="250.10")
    study.run()
    study.assert_applied()

    study.type("p16", "250.10", "numbers")
    with pytest.raises(fedsift.InputError, match=r"could be either\. Write \[250\.1"):
        study.run()


@pytest.mark.parametrize(
    ("cell", "meanings"),
    [
        ("007", ["007"]),
        ("7", ["007", "7"]),
        ("[7]", ["7"]),
        ("1.00E+05", ["1e5"]),
        ("1,1", ["1.10"]),
        ("1234567890123450000", LONG_IDS),
        ("1.23457E+18", []),
    ],
)
def test_what_a_saved_cell_may_mean(cell, meanings):
    assert Spellings(["007", "7", "1e5", "1.10", *LONG_IDS]).meanings(cell) == meanings


@pytest.mark.parametrize("save", ["semicolons", "utf-16", "workbook"])
def test_every_use_reads_an_audit_however_it_was_saved(tmp_path, save):
    study = Study(tmp_path, "data.drop=ref")
    before = fedsift.load(study.out).audits().set_index("row").sort_index()
    study.type("p10", "drop", save)

    after = fedsift.load(study.out).audits().set_index("row").sort_index()
    pd.testing.assert_frame_equal(after.drop(columns="decision"), before.drop(columns="decision"))
    assert study.decisions() == {"p10": "drop"}
    assert b"p10" not in Review(study.out).corrected()[1]


def test_copies_of_an_audit_that_disagree_are_refused_and_none_is_passed_over(tmp_path):
    study = Study(tmp_path, "data.drop=ref")
    study.type("p10", "a", "workbook")
    with pytest.raises(Conflict, match=r"decided in .*audit\.xlsx"):
        study.click("p10", "b")
    study.type("p10", "b")
    with pytest.raises(fedsift.InputError, match=r"audit\.xlsx.* differs.*audit\.csv"):
        study.run()
    with pytest.raises(fedsift.InputError, match="decide row 10 differently"):
        study.decisions()

    workbook = study.path("p10").with_suffix(".xlsx")
    workbook.rename(workbook.with_name("audit (1).xlsx"))
    study.run()
    assert "audit (1).xlsx" in " ".join(fedsift.load(study.out).result["notes"])


def test_learning_does_not_replace_a_file_that_was_saved_meanwhile(tmp_path):
    study = Study(tmp_path, "data.drop=ref")
    review = Review(study.out)
    with (
        patch.object(review, "_fit", lambda: study.type("p10", "drop")),
        pytest.raises(Conflict, match="saved by another program"),
    ):
        review.learn()
    assert study.decisions() == {"p10": "drop"}


def test_only_a_programs_mark_in_every_empty_cell_is_no_decision(tmp_path):
    study = Study(tmp_path, "data.drop=ref")
    study.type("p10", "a")
    rows = read(path := study.path("p10"))
    for word in ("NA", "?"):
        study.type("p11", word)
        with pytest.raises(fedsift.InputError, match="is no class"):
            study.run()
    rows.replace({"decision": {"": "NA"}}).to_csv(path, index=False)  # as R saves it
    assert study.decisions() == {"p10": "a"}
    study.run()
    assert study.decisions() == {"p10": "a"}


def test_a_decision_follows_an_id_that_a_spreadsheet_has_changed_in_the_source(tmp_path):
    study = Study(tmp_path, "data.id=ref", table=patients().drop(index=1))
    study.type("007", "drop")
    study.table = study.table.replace({"ref": {"007": "7"}})
    study.run()
    assert study.decisions() == {"7": "drop"}


def test_a_decision_does_not_pass_from_a_deleted_id_to_its_number(tmp_path):
    study = Study(tmp_path, "data.id=ref")
    study.type("007", "b")  # which is the label of row 7
    study.table = study.table.drop(index=0)
    with pytest.raises(fedsift.InputError, match="no longer has the decided row"):
        study.run()


def test_the_decisions_of_a_check_feed_a_run_on_several_files(audit, tmp_path):
    files = {name: tmp_path / f"{name}.csv" for name in ("north", "south")}
    for name, rows in patients().groupby("site"):
        rows.drop(columns=["site", "ref"]).to_csv(files[name], index=False)
    checked = fedsift.load(audit(files["north"], *QUICK)["out"]).check(files["south"])
    checked.assign(decision=["drop", *[""] * 23]).to_csv(tmp_path / "checked.csv", index=False)
    result = audit(*files.values(), *QUICK, f"data.decisions={tmp_path / 'checked.csv'}")
    decided = fedsift.load(result["out"]).audits().query("decision != ''")
    assert decided[["site", "row"]].to_numpy().tolist() == [["south", checked["row"][0]]]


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
