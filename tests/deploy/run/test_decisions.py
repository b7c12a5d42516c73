"""Training a deployment again, when only some of its sites have decisions."""

import os
import shutil

import pandas as pd
import pytest

from fedsift import InputError
from fedsift.core.decisions import DROPPED
from fedsift.deploy.run.decisions import decisions_path
from fedsift.reviewing.review import Review
from fedsift.store.start_file import Start

SHORT = {"data.label": "label", "rounds": 1, "model.hidden": 8, "strategy.name": "sift"}
SHORT |= {"audit.all-rows": True}


def run_as(deployed, name, decisions):
    deployed.out = deployed.folder / "server" / name
    return deployed.run(SHORT, {"out": str(deployed.out), "data.decisions": decisions})


@pytest.mark.slow
def test_sites_without_decisions_do_not_block_the_others(flower_apps, clinics):
    (deployed := flower_apps(clinics)).run(SHORT)
    shutil.rmtree(deployed.folder / "west")  # as if it had been added since
    with pytest.raises(InputError, match="no site has an audit at sites:runs/mian"):
        run_as(deployed, "second", "sites:runs/mian")
    assert not deployed.out.exists()

    review = Review(deployed.folder / "north")
    labels = pd.read_csv(deployed.folder / "north/runs/main/audit.csv").sort_values("row")["given"]
    review.decide(range(12), ["abc".index(label) for label in labels[:12]])  # enough to teach
    notes = run_as(deployed, "second", "sites:runs/main")["notes"]
    assert "sites:runs/main holds no decision at south, west" in " ".join(notes)

    Review(deployed.folder / "west").decide([0], DROPPED)
    assert "holds no decision at south," in " ".join(run_as(deployed, "3rd", "sites:runs")["notes"])
    for site, total in {"north": 12, "south": 0, "west": 1}.items():
        audit = pd.read_csv(deployed.folder / site / "runs/3rd/audit.csv")
        assert audit["decision"].count() == total


@pytest.mark.parametrize(
    ("named", "run_id", "expected"),
    [
        ("runs/other", "ffffffff", "runs/other"),
        ("runs/main", "ffffffff", "runs/main"),
        ("runs/main", "00000003", "runs/main~00000000"),  # itself, as after a restart
        ("runs/main~00000000", "00000000", "runs"),  # which holds no audit
        ("runs", "ffffffff", "runs/main"),
        ("runs", "00000003", "runs/other"),
        ("runs", "00000000", "runs"),
        ("runs/absent", "ffffffff", "runs/absent"),
        ("mine.csv", "ffffffff", "mine.csv"),
    ],
)
def test_a_run_reads_the_latest_audit_before_its_own(tmp_path, named, run_id, expected):
    for number, name in enumerate(["main~00000000", "other", "main~00000002", "main"]):
        folder = tmp_path / "runs" / name
        Start(id=f"{number:08}").write(folder)
        os.utime(folder / "start.json", (number, number))
        if number != 2:  # that run failed
            (folder / "audit.csv").touch()
    assert decisions_path(tmp_path / named, tmp_path / "runs", run_id) == tmp_path / expected
