"""How the run's status is read, from a SuperLink that says what it is told to."""

import httpx
import pytest

from fedsift import InputError, RunError
from fedsift.core.errors import tag_error
from fedsift.deploy.folder.progress_file import RunProgress
from fedsift.deploy.services.submit import MAX_CRASHES, submit


class SuperLink:
    """Fails each run with the next of its outcomes. At None, it cannot be reached."""

    def __init__(self, *outcomes):
        self.outcomes = list(outcomes)
        self.submitted = []
        self.online = []
        self.on_start = lambda: None

    def online_nodes(self):
        return self.online

    def stop_runs(self):
        pass

    def start_run(self, project):
        self.submitted.append(project["tool"]["flwr"]["app"]["config"]["resume"])
        self.on_start()
        return 1

    def run_outcome(self, run_id):
        details = self.outcomes.pop(0)
        if details is None:
            raise httpx.ConnectError("refused")
        return "failed", details


@pytest.mark.parametrize("kind", [InputError, RunError])
def test_a_death_is_resumed_but_the_runs_own_error_is_passed_on(tmp_path, kind):
    link = SuperLink(
        None, "No response", f"ServerApp failed with exception: {tag_error(kind('Why.'))}"
    )
    with pytest.raises(kind, match=r"^Why\.$"):
        submit(link, {}, tmp_path, resume=False)
    assert link.submitted == [False, True, True]


def test_a_server_that_keeps_dying_is_given_up(tmp_path):
    with pytest.raises(RunError, match=f"died {MAX_CRASHES} times"):
        submit(SuperLink(*[None] * MAX_CRASHES), {}, tmp_path, resume=False)


@pytest.mark.parametrize(
    ("online", "line"),
    [
        ([], "Not connected: north, south"),
        (["north"], "Connected: north. Not connected: south"),
        (["north", "south"], "Connected: north, south"),
        ([""], "Connected: 1"),
    ],
)
def test_the_operator_is_told_once_which_sites_are_missing(tmp_path, capsys, online, line):
    link = SuperLink(*["No response"] * MAX_CRASHES)
    link.online = online
    opening = RunProgress(run="main", stage="opening", sites=["north", "south"])
    link.on_start = lambda: opening.write(tmp_path)
    with pytest.raises(RunError):
        submit(link, {"config": "run.toml"}, tmp_path / "main", resume=False)
    assert capsys.readouterr().out.splitlines().count(line) == 1


def test_the_operator_is_told_once_that_the_run_waits(tmp_path, capsys):
    def printed(on_start):
        link = SuperLink(*["No response"] * MAX_CRASHES)
        link.on_start = on_start
        with pytest.raises(RunError):
            submit(link, {}, tmp_path / "main", resume=False)
        return capsys.readouterr().out

    waiting = RunProgress(run="main", stage="training", awaited=["south"])
    assert printed(lambda: waiting.write(tmp_path)).count("waits for south to connect, until") == 1
    assert "waits" not in printed(lambda: None)  # That record is now a stopped run's.
