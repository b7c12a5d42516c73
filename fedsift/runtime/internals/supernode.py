"""Start a SuperNode, and take its messages through its runtime API from a process beside it.

Flower's own client of that API starts a process for each message, and runs the code that the
server sends. A site must do neither.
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

# A timeout, or a break in a connection that had been made. A wrong certificate is neither.
_TRANSIENT_ERRORS = (httpx.TimeoutException, httpx.ReadError, httpx.WriteError)

# A SuperNode that is refused in two threads at once interrupts its own exit. Its other threads
# would then keep it alive, and nothing would start it again. Hence the `os._exit`.
_SUPERNODE_SCRIPT = """
import os, traceback
from flwr.supernode.cli import flower_supernode
from fedsift.runtime.internals.supernode import retry_transient_errors
try:
    retry_transient_errors()
    flower_supernode()
except Exception:
    traceback.print_exc()
finally:
    os._exit(1)
"""
SUPERNODE_COMMAND = (sys.executable, "-P", "-u", "-c", _SUPERNODE_SCRIPT)
"""The command ``flower-supernode``, changed to outlast outages and to end with its main thread."""

log = logging.getLogger(__name__)


def retry_transient_errors() -> None:
    """Have the SuperNode of this process retry after a timeout or a broken connection.

    It would drop its message at any error that mentions TLS, such as a slow handshake.
    """

    def make_invoker() -> RetryInvoker:
        invoker = make_simple_http_retry_invoker()
        flower_gives_up = invoker.should_giveup
        assert flower_gives_up

        def should_give_up(error: Exception) -> bool:
            return not isinstance(error, _TRANSIENT_ERRORS) and flower_gives_up(error)

        invoker.should_giveup = should_give_up
        return invoker

    vars(fleet_http_connection)["make_simple_http_retry_invoker"] = make_invoker


def deactivate_node(
    address: str, authority: bytes, key: EllipticCurvePrivateKey, node_id: int
) -> None:
    """Tell the SuperLink that a node has gone.

    For a minute, it would take a killed node for alive, and refuse its key to a new one.

    Args:
        address: Where the fleet API is served, as HOST:PORT.
        authority: The certificate that has signed the server's.
        key: The node's private key.
        node_id: The id that the node had.
    """
    interceptors = [NodeAuthHttpInterceptor(key, key.public_key())]
    insecure = False
    with FleetHttpClient.from_server_address(address, insecure, authority, interceptors) as fleet:
        fleet.DeactivateNode(DeactivateNodeRequest(node_id=node_id))


def runtime_client(port: int, token: str = "") -> RuntimeHttpClient:
    """Connect to the SuperNode at a loopback port. Calls about one task need that task's token."""
    interceptors = [RuntimeTokenHttpInterceptor(token)] if token else []
    return RuntimeHttpClient(f"http://127.0.0.1:{port}", interceptors=interceptors, verify=False)


def serve_one_message(
    client: RuntimeHttpClient, port: int, answer: Callable[[Message, Context], Message]
) -> bool:
    """Answer the SuperNode's next message, and say whether it had one.

    Args:
        client: A `runtime_client` without a token.
        port: The port of the same SuperNode.
        answer: Returns the reply to a message.
    """
    try:
        task = client.AcquireTask(AcquireTaskRequest(supported_task_types=[TaskType.CLIENT_APP]))
    except httpx.HTTPError:  # The SuperNode is starting, or has ended.
        return False
    if not task.token:
        return False

    with runtime_client(port, task.token) as task_client:
        # Without heartbeats, the SuperNode gives up on a long task.
        heartbeats = HeartbeatSender(lambda: _send_heartbeat(task_client))
        heartbeats.start()
        try:
            message, context, _, _ = pull_task_input(task_client)
            reply = answer(message, context)
            push_message(task_client, reply, context)
            push_task_output(task_client, None, SubStatus.COMPLETED, "")
        except (httpx.HTTPError, RuntimeError) as error:
            log.warning("A message was lost: %s", error)
        finally:
            heartbeats.stop()
    return True


def error_reply(message: Message, reason: str) -> Message:
    """Return the reply that Flower would send if the ClientApp had raised an exception."""
    return Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, reason), reply_to=message)


def _send_heartbeat(task_client: RuntimeHttpClient) -> bool:
    """Send one heartbeat. It always reports success, so that the next is sent as usual."""
    with suppress(httpx.HTTPError):
        task_client.SendTaskHeartbeat(SendTaskHeartbeatRequest())
    return True
