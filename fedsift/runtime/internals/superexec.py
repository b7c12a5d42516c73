"""What Flower's SuperExec does: take a submitted run from the SuperLink, and run its ServerApp.

SuperExec is a process of its own that polls once a second, and starts a new interpreter for the
ServerApp. It offers no way to fork one that has imported PyTorch already, so
`deploy.services.executor` takes its place, through the SuperLink's runtime API.
"""

from functools import partial
from importlib import import_module
from queue import Queue
from threading import Thread
from typing import Any

import flwr.superlink.main  # noqa: F401  (The SuperLink imports it late, so a fork would not share it.)
from flwr.proto.runtime_pb2 import AcquireTaskRequest
from flwr.supercore import logger
from flwr.supercore.constant import TaskType
from flwr.supercore.runtime import RuntimeHttpClient

NO_SUPEREXEC = "--isolation=process"  # With this option, the SuperLink starts none.

# Its package exports a function of the same name, which hides it from an import statement.
_runtime = import_module("flwr.superlink.runtime.run_serverapp")


class RunQueue:
    """The runs that have been submitted to a SuperLink, and wait for a ServerApp.

    Args:
        link: The SuperLink's address, as HOST:PORT.
        authority: The content of ca.pem, or None to connect without TLS.
    """

    def __init__(self, link: str, authority: bytes | None) -> None:
        self._client = RuntimeHttpClient.from_server_address(link, not authority, authority, [])

    def close(self) -> None:
        """Close the connection."""
        self._client.close()

    def claim(self) -> str | None:
        """Claim the oldest run, and return its token for `run_server_app`, or None if none waits.

        Raises:
            httpx.HTTPError: If the SuperLink is down or refuses.
        """
        request = AcquireTaskRequest(supported_task_types=[TaskType.SERVER_APP])
        return str(self._client.AcquireTask(request).token) or None


def run_server_app(link: str, authority: bytes | None, token: str) -> None:
    """Run the ServerApp of a claimed run, report its outcome, and exit this process.

    Args:
        link: The SuperLink's address, as HOST:PORT.
        authority: The content of ca.pem, or None to connect without TLS.
        token: What `RunQueue.claim` returned.
    """
    output: Queue[str | None] = Queue()
    logger.mirror_output_to_queue(output)
    vars(_runtime)["start_log_uploader"] = _start_log_uploader
    _runtime.run_serverapp(
        runtime_api_address=link,
        log_queue=output,
        token=token,
        insecure=not authority,
        certificates=authority,
        runtime_dependency_install=False,
    )


def _start_log_uploader(**arguments: Any) -> Thread:
    """Start Flower's uploader of the log, and have the ServerApp wait for it at the end.

    Before it reports the run's outcome, Flower would instead sleep for a second.
    """
    uploader = logger.start_log_uploader(**arguments)
    vars(_runtime)["flush_logs"] = partial(logger.stop_log_uploader, log_uploader=uploader)
    return uploader
