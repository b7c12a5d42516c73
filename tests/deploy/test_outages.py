"""Answers that a broken line loses, and uploads that never end."""

import asyncio
import time
from functools import partial
from types import SimpleNamespace

import httpx
import pytest
from flwr.app import Message
from flwr.common.serde import message_to_proto
from flwr.proto.message_pb2 import PullObjectResponse
from flwr.supercore.inflatable.inflatable_object import get_all_nested_objects, get_object_tree
from flwr.superlink.grid.http_grid import HttpGrid
from flwr.supernode import fleet_http_connection

from fedsift.deploy import gate
from fedsift.messages import Call, Reply
from fedsift.runtime.internals import flower, superlink, supernode
from fedsift.runtime.transport import Transport


@pytest.fixture
def through_gate(monkeypatch):
    """Make calls, each a name, a body and a node. The SuperLink gives ``answers`` in turn."""
    monkeypatch.setattr(gate, "HOLD_SECONDS", 0)

    async def post_all(calls, answers):
        link = httpx.MockTransport(lambda request: httpx.Response(**answers.pop(0)))
        with monkeypatch.context() as patch:
            patch.setattr(httpx, "AsyncClient", partial(httpx.AsyncClient, transport=link))
            proxy = gate.Gate("superlink", None)
        site = httpx.AsyncClient(transport=httpx.ASGITransport(proxy.app), base_url="http://gate")
        responses = []
        for name, body, node in calls:
            headers = {superlink.NODE_HEADER: node}
            answer = await site.post(superlink.FLEET_PATH + name, content=body, headers=headers)
            responses.append(answer.text if answer.is_success else answer.status_code)
            await asyncio.sleep(0.001)
        assert not answers
        return responses

    def through_gate(calls, answers):
        whole = [
            {"status_code": 200, "text": a} if isinstance(a, str) else {"status_code": a}
            for a in answers
        ]
        return asyncio.run(post_all(calls, whole))

    return through_gate


def test_a_message_is_given_again_until_its_node_shows_that_it_came(through_gate):
    pull, beat, fetch = (
        (name, "north", "key") for name in ("pull-messages", "send-node-heartbeat", "get-run")
    )
    answers = through_gate([pull, beat, pull, fetch, pull], ["train", "ok", "", "run", ""])
    assert answers == ["train", "ok", "train", "run", ""]


def test_a_lost_message_goes_to_nobody_else_and_gives_way_to_a_newer_one(through_gate):
    own, other, forged = ("north", "key"), ("south", "another"), ("north", "key")
    pulls = [("pull-messages", *node) for node in (own, other, forged, own, own)]
    assert through_gate(pulls, ["old", "", 401, "new", ""]) == ["old", "", 401, "new", "new"]


@pytest.mark.parametrize("call", superlink.PUSHES)
def test_a_repeated_push_gets_the_first_answer_unless_that_was_a_failure(through_gate, call):
    pushes = [(call, body, "key") for body in ("one", "one", "two", "two")]
    assert through_gate(pushes, ["stored", 503, "also"]) == ["stored", "stored", 503, "also"]


def test_a_supernode_outlasts_a_slow_handshake_but_not_a_wrong_certificate(monkeypatch):
    name = "make_simple_http_retry_invoker"
    monkeypatch.setattr(fleet_http_connection, name, getattr(fleet_http_connection, name))
    slow = httpx.ConnectTimeout("_ssl.c:989: The handshake operation timed out")
    assert getattr(fleet_http_connection, name)().should_giveup(slow)
    supernode.retry_transient_errors()
    gives_up = getattr(fleet_http_connection, name)().should_giveup
    assert not gives_up(slow)
    assert not gives_up(httpx.WriteError("EOF occurred in violation of protocol (_ssl.c:2427)"))
    assert gives_up(httpx.ConnectError("[SSL: CERTIFICATE_VERIFY_FAILED]"))


class StalledGrid(HttpGrid):
    """Flower's own grid, over a SuperLink at which all uploads but the last never end."""

    def __init__(self):
        super().__init__(token="any")
        self.set_run(run := flower.Run.create_empty(run_id=1))
        flower.act_as_server(run)
        self._replies, self._pieces, self._looks = [], {}, 0
        calls = {"PullMessages": self._pull, "PullObject": self._piece}
        self._client = SimpleNamespace(**calls, ConfirmMessageReceived=lambda request: None)

    def push_messages(self, messages):
        for number, message in enumerate(messages):
            flower.set_message_id(message, f"call {number}")
            reply = Message(Reply(values={str(number): {}}).to_record(), reply_to=message)
            flower.set_message_id(reply, reply.object_id)
            self._replies.append(reply)
        self._pieces = {
            name: each.deflate() for name, each in get_all_nested_objects(reply).items()
        }
        return [message.metadata.message_id for message in messages]

    def _pull(self, request):
        """The last reply comes while the first look is held up."""
        self._looks += 1
        there = self._replies if self._looks > 1 else self._replies[:-1]
        there = [r for r in there if r.metadata.reply_to_message_id in request.message_ids]
        trees = list(map(get_object_tree, there))
        return SimpleNamespace(
            messages_list=map(message_to_proto, there), message_object_trees=trees
        )

    def _piece(self, request):
        piece = self._pieces.get(request.object_id, b"")
        return PullObjectResponse(
            object_found=True, object_available=bool(piece), object_content=piece
        )


@pytest.mark.slow
@pytest.mark.timeout(60)  # Flower would wait for over an hour
def test_unfinished_uploads_end_at_the_timeout_and_cost_no_other_reply():
    transport, started = Transport(StalledGrid(), deployed="012", timeout=0.5), time.monotonic()
    *stalled, whole = transport.call([(5 + n, Call("train", sites={str(n): ()})) for n in range(3)])
    assert time.monotonic() - started > 0.5
    assert [reply.failures for reply in stalled] == [
        {site: "no reply came within 0.5 s"} for site in "01"
    ]
    assert whole.values == {"2": {}}
