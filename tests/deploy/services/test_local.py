"""Real services under `fedsift deploy up`, with TLS and keys."""

import shutil
import signal
import ssl
import sys
from pathlib import Path

import httpx
import psutil
import pytest

from benchmarks.deployed import free_port, up
from fedsift import RunError
from fedsift.deploy.folder.keys import write_site_keys
from fedsift.deploy.network.gate_client import ConnectionProblem, connected_sites
from fedsift.deploy.services import local, processes
from fedsift.deploy.services.definition import Service
from fedsift.deploy.services.launcher import Launcher
from fedsift.deploy.setup.creation import create


def test_a_service_that_never_listens_is_not_awaited_for_ever(monkeypatch):
    monkeypatch.setattr(local, "START_SECONDS", 0.2)
    idle = [sys.executable, "-c", "import time; time.sleep(60)"]
    services = (
        Service("link", idle, [], [], free_port()),
        Service("job", idle, [], [], None, ["link"]),
    )
    running = {service.name: local.ServiceProcess(service, None) for service in services}
    with pytest.raises(RunError, match="link has not opened its port"):
        local.supervise(running, Launcher({}))
    processes.stop([running["link"].process], 1)


@pytest.mark.slow
def test_ctrl_c_ends_every_service_and_prints_the_command_that_goes_on(clinics, tmp_path):
    files, folder = [str(clinics[name]) for name in ("north", "south")], tmp_path / "my sites"
    create(files, "label", [], f"localhost:{free_port()}", folder)
    with up(folder, "rounds=3", run="second") as server:
        server.until(lambda: "Started superlink" in server.said)
        superlink = server.service("superlink")
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(60) == 130
    assert f"To go on: fedsift deploy up '{folder}' rounds=3 --run=second --resume" in server.said
    assert not superlink.is_running()


@pytest.mark.slow
def test_a_run_outlives_a_node_and_its_superlink_and_admits_no_stranger(clinics, tmp_path):
    folder, address = tmp_path / "deployment", f"localhost:{free_port()}"
    settings = ["rounds=20", "strategy.corrector=false", "audit.judge=model", "model.hidden=16"]
    files = [str(clinics[name]) for name in ("north", "south")]
    create([*files, *settings], "label", ["west"], address, folder)
    # The remote site takes its folder away, and starts it by itself.
    west = Path(shutil.move(folder / "sites/west", tmp_path / "elsewhere"))
    shutil.copy(clinics["west"], west / "data")
    authority = folder / "server/keys/ca.pem"
    write_site_keys(
        tmp_path / "stranger", authority.read_bytes(), "north", tmp_path / "unknown.pub"
    )

    with up(folder) as server, up(west) as remote:
        server.until(server.rounds)
        north, south = server.service("site-0"), server.service("site-1")
        assert north.cmdline() == server.process.cmdline()  # It is a fork.
        south.kill()
        server.until(lambda: any("failed" in line for line in server.rounds()))
        north.suspend()  # Rounds are quick, so north holds the run up while something happens.
        log = folder / "sites/south/site.log"
        server.until(lambda: log.read_text().count("Connected to") == 2)
        rounds_before = len(server.rounds())
        north.resume()
        server.until(lambda: 3 in [line["sites"] for line in server.rounds()[rounds_before + 2 :]])

        north.suspend()
        started = server.process.children(recursive=True)
        server.service("superlink").kill()
        server.until(lambda: "Resuming" in server.said)
        with httpx.Client(verify=ssl.create_default_context(cafile=authority)) as client:
            paths = ["v1/control/list-runs", "v1/runtime/acquire-task", "v1/fleet/%2e%2e", "docs"]
            assert {client.post(f"https://{address}/{path}").status_code for path in paths} == {404}
        with pytest.raises(ConnectionProblem, match="refuses"):
            connected_sites(address, tmp_path / "stranger")
        started += server.process.children(recursive=True) + remote.process.children(recursive=True)
        north.resume()
        result = server.result()

    assert [line["round"] for line in server.rounds()] == list(range(1, 21))
    assert "south was left out of" in " ".join(result["notes"])
    assert result["accuracy"] > 0.8
    homes = {folder / "sites/north", folder / "sites/south", west}
    assert set(tmp_path.rglob("audit.csv")) == {home / "runs/main/audit.csv" for home in homes}
    _, alive = psutil.wait_procs(started, timeout=5)
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []
