"""The tasks by which the server makes sure that every site has the frozen and constant tensors.

`server.fixed_tensors` calls them. They stand apart from `client.fixed_tensors`, because they
import `TaskContext`, which itself imports that module.
"""

from dataclasses import dataclass

from fedsift.client.context import TaskContext
from fedsift.client.fixed_tensors import FixedTensors
from fedsift.core.task import task


@dataclass(frozen=True)
class Digest:
    """The `FixedTensors.sha256` of the server's tensors."""

    sha256: str


@dataclass(frozen=True)
class Comparison:
    """Whether its network's frozen and constant tensors are the server's."""

    same: bool


@task
def compare_fixed(context: TaskContext, request: Digest) -> Comparison:
    """Remember the server's digest, and say whether the site's tensors have it."""
    return Comparison(context.fixed_tensors.expect(request.sha256))


@task
def receive_fixed(context: TaskContext, request: FixedTensors) -> None:
    """Take the server's tensors, and use them for the rest of the run."""
    context.fixed_tensors.receive(request)


FIXED_TASKS = (compare_fixed, receive_fixed)
