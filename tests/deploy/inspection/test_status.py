"""``deploy status`` and ``deploy check`` on a deployment's folders. A stub stands for the gate."""

import json
import shutil
import subprocess
import sys
from contextlib import contextmanager, nullcontext
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from benchmarks.deployed import free_port
from fedsift import InputError, cli, deploy
from fedsift.deploy.folder import certificates
from fedsift.deploy.folder.progress_file import RunProgress
from fedsift.deploy.inspection import connectivity
from fedsift.deploy.network.gate_client import ConnectionProblem
from fedsift.deploy.run.recording import record_progress, recorded
from fedsift.messages import Call, Reply
from fedsift.runtime.transport import Transport

RUN = json.dumps({"run": "main", "id": "0123abcd", "settings": {"rounds": 20}})


def new_deployment(folder):
    address = f"127.0.0.1:{free_port()}"
    deploy.init(out=folder, label="label", remote=["north", "south"], address=address)
    (folder / "sites/north/data/rows.csv").write_text("x,label\n1,ill\n2,well\n3,ill\n")
    return folder


@pytest.fixture
def server(tmp_path):
    return new_deployment(tmp_path / "mine")


@pytest.fixture
def north(server):
    return server / "sites/north"


@pytest.fixture
def connected(monkeypatch):
    """The sites that the gate names. A test may change the list."""
    names = ["north"]
    monkeypatch.setattr(connectivity, "connected_sites", lambda address, keys: names)
    return names


@contextmanager
def running(server):
    """Record a run at the server, and yield a function that tells it of an answered call."""

    @contextmanager
    def opening():
        assert "waiting for south" in str(deploy.status(server))
        yield SimpleNamespace(rounds_done=0, config=SimpleNamespace(rounds=20)), SimpleNamespace()

    with recorded(opening(), server / "server/runs/main", ["north", "south"]) as (_, transport):
        yield lambda call: transport.listener(call, Reply())


def test_the_server_sees_who_is_connected_and_how_far_its_run_is(server, connected):
    text = str(deploy.status(server))
    assert "Connected (1): north.\nNot connected (1): south.\nNo run has started yet." in text
    with running(server) as answered:
        assert "Run main: round 1 of 20" in str(deploy.status(server))
        answered(Call("train", 3))
        assert "Run main: round 3 of 20, without south, since " in str(deploy.status(server))
        assert "waits up to two minutes" in str(deploy.status(server))
        connected.append("south")
        assert "waits" not in str(deploy.status(server))
        answered(Call("judge_gram", 20))
        answered(Call("unmask", 20))
        assert "Run main: auditing, since " in str(deploy.status(server))
    assert "Run main: finished at " in str(deploy.status(server))


def test_the_server_shows_a_wait_for_a_site_while_it_lasts(server, connected):
    shown = []

    def get_nodes():
        shown.append(str(deploy.status(server)))
        return [SimpleNamespace(node_id=1, name="south")] if len(shown) > 1 else []

    job = SimpleNamespace(rounds_done=0, config=SimpleNamespace(rounds=20))
    transport = Transport(SimpleNamespace(get_nodes=get_nodes), deployed=["north", "south"])
    with recorded(nullcontext((job, transport)), server / "server/runs/main", transport.deployed):
        transport.hosts(["south"], 1)
        assert "The run waits for south to connect, until " in shown[-1]
        assert "to connect" not in str(deploy.status(server))


def test_a_run_that_has_failed_or_was_killed_is_not_shown_as_running(server, connected):
    with pytest.raises(InputError), running(server):
        raise InputError("south refuses: its own log says what is wrong.")
    progress = deploy.status(server).progress
    assert (progress.stage, progress.reason[:13]) == ("failed", "south refuses")

    long_ago = datetime.now(UTC) - timedelta(hours=3)
    killed = RunProgress(run="main", stage="training", round=4, rounds=20, updated=long_ago)
    (server / "server/runs/.progress.json").write_text(killed.model_dump_json())
    text = str(deploy.status(server))
    assert "stopped in round 4 of 20" in text
    assert "(3 hours ago)" in text


def test_without_a_readable_record_the_newest_run_folder_tells(server, connected):
    run = server / "server/runs/earlier"
    run.mkdir()
    (run.parent / ".progress.json").write_text("")
    (run / "start.json").touch()
    assert "Run earlier: stopped at" in str(deploy.status(server))
    (run / "result.json").touch()
    assert "Run earlier: finished at" in str(deploy.status(server))


def test_a_site_follows_the_run_by_its_calls(north, connected):
    def shown(task, round=0, reply=None):
        record_progress(north, Call(task, round, run=RUN), reply)
        return str(deploy.status(north))

    assert "This site, north, is connected." in shown("roll_call")
    assert "Run main: opening" in shown("header")
    refusal = Reply(failures={"north": "it refuses: it takes part only with data.label=label."})
    assert shown("header", reply=refusal).endswith("it takes part only with data.label=label.")
    assert "Run main: training, as of" in shown("train_linear")
    assert "Run main: round 2 of 20" in shown("train", 2)
    since = deploy.status(north).progress.since
    shown("train", 2, Reply())
    assert deploy.status(north).progress.since == since
    assert "Run main: auditing" in shown("finish")
    assert "Run main: finished" in shown("finish", reply=Reply())


def test_a_servers_texts_reach_neither_a_path_nor_the_terminal(north, connected):
    for run in ("", "[]", '{"run": 1}', RUN.replace("20", '"x"'), "[" * 10**5):
        record_progress(north, Call("train", 1, run=run))
    assert deploy.status(north).progress is None

    run = RUN.replace("main", "../\\u001b[2J" + "x" * 999).replace("20", "1e999")
    failure = Reply(failures={"north": "\x1b[2J\nConnected"})
    record_progress(north, Call("train", 10**30, run=run), failure)
    *_, line = str(deploy.status(north)).split("\n")
    assert line.startswith("Run _")
    assert line.isprintable()
    assert len(line) < 250
    assert [path.name for path in (north / "runs").iterdir()] == [".progress.json"]


def test_a_site_is_warned_of_its_roster_its_data_and_the_certificate(
    tmp_path, connected, monkeypatch
):
    monkeypatch.setattr(certificates, "VALID_DAYS", 10)
    south = new_deployment(tmp_path / "short") / "sites/south"
    connected.append("east")
    status = deploy.status(south)
    assert "This site, south, is not connected." in str(status)
    expiry, data, roster = status.warnings
    assert "expires in 9 days" in expiry
    assert data.startswith("south cannot start")
    assert "roster lacks east" in roster


@pytest.mark.slow
def test_status_needs_neither_pytorch_nor_a_running_server(server):
    RunProgress(run="main", stage="training", round=4).write(server / "server/runs")
    code = (
        "import sys, fedsift.cli, fedsift.deploy as d; print(d.status(sys.argv[1]), *sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", code, server], text=True)
    assert "is not running" in output
    assert "Sites: north, south.\nRun main: stopped in round 4" in output
    assert "torch" not in output.split()


def test_check_passes_while_the_server_is_down_and_fails_on_a_problem(north):
    result = CliRunner().invoke(cli.app, ["deploy", "check", str(north)])
    assert result.exit_code == 0
    assert "'ill' (2), 'well' (1)" in result.output
    assert "The keys are in order" in result.output
    assert "Worth a look: The server at 127.0.0.1" in result.output

    (north / "data/rows.csv").unlink()
    result = CliRunner().invoke(cli.app, ["deploy", "check", str(north)])
    assert result.exit_code == 2
    assert f"Mend this: {north / 'data'} is empty." in result.output


def test_check_does_not_vouch_for_remote_sites_or_for_a_key_that_is_not_in_use(server, connected):
    assert "No site is on this machine" in str(deploy.check(server))
    deploy.make_key(server / "sites/north")
    (doubt,) = deploy.check(server / "sites/north").doubts
    assert "new key is not in use yet" in doubt


def test_check_names_faulty_keys_and_a_server_that_refuses(north, connected, monkeypatch):
    assert deploy.check(north).problems == deploy.check(north).doubts == []
    shutil.copy(north.parent / "south/keys/node.key", north / "keys")
    assert "lacks this site's own key" in deploy.check(north).problems[0]
    (north / "keys/roster").unlink()
    assert "keys/roster is missing" in deploy.check(north).problems[0]
    (north / "keys/node.key").write_text("damaged")
    assert "readable node.key" in deploy.check(north).problems[0]

    def refuse(address, keys):
        raise ConnectionProblem("The server refuses.")

    monkeypatch.setattr(connectivity, "connected_sites", refuse)
    assert deploy.check(north).problems[-1] == "The server refuses."


def test_at_the_server_check_reads_its_sites_by_the_runs_settings(clinics, tmp_path):
    files = [clinics["north"], clinics["south"]]
    address = f"127.0.0.1:{free_port()}"
    deploy.init(*files, "data.missing=c", out=tmp_path / "mine", label="label", address=address)
    check = deploy.check(tmp_path / "mine")
    assert [report.subject for report in check.reports] == [
        "Site north",
        "Site south",
        "The server",
    ]
    assert check.problems == check.doubts == []
    assert str(check).count("2 classes") == 2
