"""The SuperNode's runtime API, through which a process beside it takes its messages.

Flower's own client of it starts a process for each message, and runs the code that the server
sends. A site must do neither.
"""

import logging
import sys
from collections.abc import Callable
from contextlib import suppress

import httpx
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey
from flwr.app import Context, Error, Message
from flwr.common.constant import ErrorCode, SubStatus
from flwr.proto.fleet_pb2 import DeactivateNodeRequest
from flwr.proto.runtime_pb2 import AcquireTaskRequest, SendTaskHeartbeatRequest
from flwr.supercore.constant import TaskType
from flwr.supercore.heartbeat import HeartbeatSender
from flwr.supercore.interceptors import RuntimeTokenHttpInterceptor
from flwr.supercore.retry import RetryInvoker, make_simple_http_retry_invoker
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.supernode import fleet_http_connection
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor
from flwr.supernode.runtime.run_clientapp import pull_task_input, push_message, push_task_output

_BROKEN = (httpx.ReadError, httpx.WriteError)  # of a connection that had been made

# A SuperNode that is refused in two threads at once interrupts its own exit. Its other threads
# would then keep it alive, and nothing would start it again.
_MAIN = """
import os, traceback
from flwr.supernode.cli import flower_supernode
from fedsift.runtime.internals.supernode import outlast_outages
try:
    outlast_outages()
    flower_supernode()
except Exception:
    traceback.print_exc()
finally:
    os._exit(1)
"""
SUPERNODE = (sys.executable, "-P", "-u", "-c", _MAIN)
"""The command ``flower-supernode``, which here ends with its main thread."""


def outlast_outages() -> None:
    """A SuperNode drops its message at any error that mentions TLS, such as a slow handshake."""

    def patient() -> RetryInvoker:
        invoker = make_simple_http_retry_invoker()
        gives_up, passing = invoker.should_giveup, (httpx.TimeoutException, *_BROKEN)
        assert gives_up
        invoker.should_giveup = lambda error: not isinstance(error, passing) and gives_up(error)
        return invoker

    vars(fleet_http_connection)["make_simple_http_retry_invoker"] = patient


def error_reply(message: Message, reason: str) -> Message:
    return Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, reason), reply_to=message)


def sign_off(link: str, authority: bytes, key: EllipticCurvePrivateKey, node_id: int) -> None:
    """The SuperLink takes a killed node for alive, and would refuse its key, for a minute."""
    signed = [NodeAuthHttpInterceptor(key, key.public_key())]
    with FleetHttpClient.from_server_address(link, False, authority, signed) as fleet:
        fleet.DeactivateNode(DeactivateNodeRequest(node_id=node_id))


def runtime_client(port: int, token: str = "") -> RuntimeHttpClient:
    signed = [RuntimeTokenHttpInterceptor(token)] if token else []
    return RuntimeHttpClient(f"http://127.0.0.1:{port}", interceptors=signed, verify=False)


def serve_one(
    client: RuntimeHttpClient, port: int, answer: Callable[[Message, Context], Message]
) -> bool:
    """Answer a message of the SuperNode at this port. Say whether it had one."""
    try:
        task = client.AcquireTask(AcquireTaskRequest(supported_task_types=[TaskType.CLIENT_APP]))
    except httpx.HTTPError:  # the SuperNode is starting, or has ended
        return False
    if not task.token:
        return False

    def beat() -> bool:  # without which the SuperNode gives a long task up
        with suppress(httpx.HTTPError):
            own.SendTaskHeartbeat(SendTaskHeartbeatRequest())
        return True

    with runtime_client(port, task.token) as own:
        (heartbeats := HeartbeatSender(beat)).start()
        try:
            message, context, _, _ = pull_task_input(own)
            push_message(own, answer(message, context), context)
            push_task_output(own, None, SubStatus.COMPLETED, "")
        except (httpx.HTTPError, RuntimeError) as error:
            logging.getLogger(__name__).warning("A message was lost: %s", error)
        finally:
            heartbeats.stop()
    return True
