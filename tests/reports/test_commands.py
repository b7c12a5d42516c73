"""Commands do what they say when they are pasted into a shell."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import fedsift
from fedsift.cli import app
from fedsift.deploy.services.definition import SITE_FOLDER_TARGET
from fedsift.reports.commands import IN_TRANSIT, NEW_ROWS, Commands
from tests.reports.invented_results import answers, result, site, visible

AWKWARD = """St Mary's "new" $HOME [1] & *"""


def pasted(line):
    """Return the arguments that a shell gives fedsift for this line."""
    script = f"fedsift() {{ printf '%s\\0' \"$@\"; }}; {line}"
    output = subprocess.run(["sh", "-c", script], capture_output=True, check=True).stdout
    return os.fsdecode(output).split("\0")[:-1]


@pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX shell")
@pytest.mark.slow
def test_commands_work_from_any_folder_whatever_the_names(blobs, tmp_path, monkeypatch):
    table = blobs([">50K", "-it's low"] * 60).assign(site=[AWKWARD] * 60 + ["b"] * 60)
    monkeypatch.chdir(tmp_path)
    table.to_csv("rows.csv", index=False)
    fedsift.audit("rows.csv", "engine=local", "rounds=1", label="label", site="site", out=AWKWARD)
    commands = Commands.for_folder(Path(AWKWARD))
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    table.to_csv(NEW_ROWS, index=False)

    assert pasted(commands.review(AWKWARD)) == [
        "review",
        str(tmp_path / AWKWARD),
        "--site",
        AWKWARD,
    ]
    for number, name in enumerate((">50K", "-it's low")):
        out = Path(f"{number}.csv")
        app(pasted(f"{commands.predict((name, 1e-9))} --out {out}"), standalone_mode=False)
        assert out.read_text().count(name) > 60
    audit_file = tmp_path / AWKWARD / "sites/b/audit.csv"
    pd.read_csv(audit_file, dtype=str).assign(decision="keep").to_csv(audit_file, index=False)
    app(pasted(commands.train_again()), standalone_mode=False)
    (second,) = Path("runs").iterdir()
    assert pd.read_csv(second / "sites/b/audit.csv")["decision"].count() == 60


@pytest.mark.parametrize(
    ("folder", "shown"),
    [
        ("/server/runs/main", "."),
        (f"{SITE_FOLDER_TARGET}/runs/main", "runs/main"),
        (f"/scratch/{IN_TRANSIT}", "."),
    ],
)
def test_a_path_that_is_not_the_readers_is_not_shown(folder, shown):
    commands = Commands.for_folder(Path(folder))
    assert shlex.split(commands.predict())[2] == shown
    assert commands.where


def test_a_deployments_server_sends_the_review_to_the_sites():
    remote = site("a", visible(None))
    del remote["folder"]
    steps = answers(result(visible(None), remote), Path("/srv/mine/server/runs/may run"))["next"]
    assert "its own folder: fedsift review 'runs/may run'" in steps
    assert "fedsift predict '/srv/mine/server/runs/may run' new.csv" in steps
