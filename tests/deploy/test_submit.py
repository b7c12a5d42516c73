"""How the run's status is read, from a SuperLink that says what it is told to."""

import io
import tomllib
import zipfile
from types import SimpleNamespace

import httpx
import pytest

from fedsift import InputError, RunError
from fedsift.deploy.submit import MOST_DEATHS, submit
from fedsift.errors import tagged


class SuperLink:
    def __init__(self, *endings):
        self.endings, self.submitted = list(endings), []

    def ListNodes(self, request):
        return SimpleNamespace(nodes_info=[])

    def StartRun(self, request):
        bundle = zipfile.ZipFile(io.BytesIO(request.fab.content))
        project = tomllib.loads(bundle.read("pyproject.toml").decode())
        self.submitted.append(project["tool"]["flwr"]["app"]["config"]["resume"])
        return SimpleNamespace(run_id=1)

    def ListRuns(self, request):
        if not request.run_id:
            return SimpleNamespace(run_dict={})
        if (details := self.endings.pop(0)) is None:
            raise httpx.ConnectError("refused")
        status = SimpleNamespace(status="finished", sub_status="failed", details=details)
        return SimpleNamespace(run_dict={1: SimpleNamespace(status=status)})


@pytest.mark.parametrize("kind", [InputError, RunError])
def test_a_death_is_resumed_but_the_runs_own_error_is_passed_on(tmp_path, kind):
    link = SuperLink(
        None, "No response", f"ServerApp failed with exception: {tagged(kind('Why.'))}"
    )
    with pytest.raises(kind, match=r"^Why\.$"):
        submit(link, {}, tmp_path, resume=False)
    assert link.submitted == [False, True, True]


def test_a_server_that_keeps_dying_is_given_up(tmp_path):
    with pytest.raises(RunError, match=f"died {MOST_DEATHS} times"):
        submit(SuperLink(*[None] * MOST_DEATHS), {}, tmp_path, resume=False)
