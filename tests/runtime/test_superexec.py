"""What `runtime.internals.superexec` assumes of Flower, on a real SuperLink."""

import sys
import time
from contextlib import closing

import httpx
import pytest

from benchmarks.deployed import free_port
from fedsift.deploy.services import processes
from fedsift.deploy.services.definition import ENVIRONMENT
from fedsift.runtime.internals.control import ControlClient
from fedsift.runtime.internals.superexec import NO_SUPEREXEC, RunQueue

FAILING_APP = """
import sys
from flwr.serverapp import ServerApp
from flwr.supercore.logger import flush_logs
from fedsift.runtime.internals import superexec

assert superexec._runtime.flush_logs is flush_logs
app = ServerApp()

@app.main()
def main(grid, context):
    assert superexec._runtime.flush_logs is not flush_logs
    print("its last words")
    raise ValueError("on purpose")

superexec.run_server_app(sys.argv[1], None, sys.argv[2])
"""


def claim_when_up(runs):
    for _ in range(1200):
        try:
            return runs.claim()
        except httpx.HTTPError:
            time.sleep(0.05)
    raise TimeoutError


@pytest.mark.slow
def test_a_run_is_claimed_once_and_reports_its_outcome_with_its_whole_log(tmp_path):
    port = free_port()
    link = f"127.0.0.1:{port}"
    environment = ENVIRONMENT | {"FLWR_HOME": str(tmp_path)}
    command = ["flower-superlink", f"--port={port}", "--insecure", NO_SUPEREXEC]
    components = {"serverapp": "__main__:app", "clientapp": "__main__:app"}
    app = {"publisher": "fedsift", "components": components}
    project = {"project": {"name": "test", "version": "1.0.0"}, "tool": {"flwr": {"app": app}}}

    superlink = processes.start(command, environment)
    try:
        with closing(RunQueue(link, None)) as runs, closing(ControlClient(link, None)) as control:
            assert claim_when_up(runs) is None
            run_id = control.start_run(project)
            token = runs.claim()
            assert runs.claim() is None
            server_app = [sys.executable, "-c", FAILING_APP, link, token]
            assert processes.start(server_app, environment).wait(60) == 1
            status, details = control.run_outcome(run_id)
            assert status == "failed"
            assert details.endswith("exception: on purpose")
            assert "its last words" in control.run_log(run_id)
    finally:
        processes.stop([superlink], 0)
