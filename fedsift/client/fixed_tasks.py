"""The tasks by which the server sees to it that every site has its frozen and constant tensors."""

from dataclasses import dataclass

from fedsift.client.context import TaskContext
from fedsift.client.fixed_tensors import FixedTensors
from fedsift.core.task import task


@dataclass(frozen=True)
class Digest:
    sha256: str


@dataclass(frozen=True)
class Comparison:
    """Whether its network's frozen and constant tensors are the server's."""

    same: bool


@task
def compare_fixed(context: TaskContext, request: Digest) -> Comparison:
    return Comparison(context.fixed_tensors.expect(request.sha256))


@task
def receive_fixed(context: TaskContext, request: FixedTensors) -> None:
    context.fixed_tensors.receive(request)


FIXED_TASKS = (compare_fixed, receive_fixed)
