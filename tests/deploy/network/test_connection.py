"""Sites and a ServerApp's grid, through a real gate and SuperLink that run in this process."""

import logging
import shutil
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime, timedelta
from functools import partial

import numpy as np
import pytest
import uvicorn
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, RecordDict
from flwr.common.serde import run_from_proto
from flwr.proto.runtime_pb2 import PullTaskInputRequest
from flwr.superlink.grid.http_grid import HttpGrid

from benchmarks.deployed import free_port
from fedsift.deploy.folder.certificates import write_server_keys
from fedsift.deploy.folder.keys import write_site_keys
from fedsift.deploy.network import admission, connection, gate
from fedsift.deploy.network.connection import Connection
from fedsift.deploy.network.gate_client import ConnectionProblem, GateClient, connected_sites
from fedsift.deploy.services.site import HealthPort
from fedsift.messages import Call, Reply
from fedsift.runtime.internals import fleet, flower, parcels, superlink
from fedsift.runtime.internals.control import ControlClient
from fedsift.runtime.internals.link_grid import with_parcels
from fedsift.runtime.internals.superexec import NO_SUPEREXEC, RunQueue
from fedsift.runtime.transport import Transport

pytestmark = pytest.mark.slow

PROJECT = {
    "project": {"name": "test", "version": "1.0.0"},
    "tool": {
        "flwr": {"app": {"publisher": "us", "components": {"serverapp": "a:b", "clientapp": "a:b"}}}
    },
}


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class Server:
    """A SuperLink and a gate in threads, with TLS, and the grid of a run that has started."""

    def __init__(self, folder):
        self.folder = folder
        self.keys = folder / "server"
        self.authority = write_server_keys(self.keys, "localhost")
        self.address = f"localhost:{free_port()}"
        self.gate_calls = []
        self._link_port = free_port()
        self.link = f"localhost:{self._link_port}"
        self._servers = []

    def start(self):
        app = superlink.create_superlink("localhost", self._link_port, self.keys, [NO_SUPEREXEC])
        self.state = app.state
        self._serve(app, self._link_port)
        proxy = gate.Gate(self.link, self.keys).app

        async def counted(scope, receive, send):
            self.gate_calls.append(scope.get("path", "").removeprefix(fleet.FLEET_PATH))
            await proxy(scope, receive, send)

        self._serve(counted, int(self.address.rpartition(":")[2]))

        with closing(ControlClient(self.link, self.keys)) as control:
            control.start_run(PROJECT)
        with closing(RunQueue(self.link, self.authority)) as runs:
            stock_grid = HttpGrid(self.link, False, self.authority, token=runs.claim())
        task = stock_grid._runtime_client.PullTaskInput(PullTaskInputRequest())
        stock_grid.set_run(run_from_proto(task.run))
        flower.act_as_server(stock_grid.run)
        self.grid = with_parcels(stock_grid)

    def stop(self):
        for server, thread in self._servers:
            server.should_exit = True
            thread.join()
        self._servers = []

    def admit(self, name):
        keys = self.folder / name
        write_site_keys(keys, self.authority, name, self.keys / f"sites/{name}.pub")
        return keys

    def node_of(self, name):
        wait_until(lambda: name in [node.name for node in self.grid.get_nodes()])
        return next(node.node_id for node in self.grid.get_nodes() if node.name == name)

    def send(self, name, content):
        message = Message(content, self.node_of(name), "query", ttl=60)
        return list(self.grid.push_messages([message]))

    def replies(self, message_ids):
        replies = []
        wait_until(lambda: replies.extend(self.grid.pull_messages(message_ids)) or replies)
        return replies

    def _serve(self, app, port):
        tls = {"ssl_certfile": self.keys / "server.pem", "ssl_keyfile": self.keys / "server.key"}
        server = uvicorn.Server(uvicorn.Config(app, port=port, log_config=None, **tls))
        server.force_exit = True
        thread = threading.Thread(target=server.run, daemon=True)
        thread.start()
        wait_until(lambda: server.started)
        self._servers.append((server, thread))


class BareSite:
    """A site whose calls the test makes itself."""

    def __init__(self, server, keys):
        self.client = GateClient(server.address, keys)
        self.node = fleet.FleetNode(
            self.client.post, fleet.activate(self.client.post, self.client.key)
        )


class RunningSite:
    """A `Connection` in a thread, which sends back what it gets."""

    def __init__(self, address, keys):
        self.health = []
        self._connection = Connection(address, keys, self.health.append)
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def _serve(self):
        with pytest.raises(InterruptedError):
            self._connection.serve(lambda message: Message(message.content, reply_to=message))

    def stop(self):
        def interrupt():
            raise InterruptedError

        self._connection._pull = interrupt
        self._connection._inbox.put(InterruptedError())
        self._thread.join()


@pytest.fixture
def stopped_server(tmp_path, monkeypatch):
    monkeypatch.setattr(admission, "_REREAD_SECONDS", 0)
    monkeypatch.setattr(connection, "_MAX_PAUSE_SECONDS", 0.1)
    monkeypatch.setattr("sys.argv", [])
    monkeypatch.setenv("FLWR_HOME", str(tmp_path / "flower"))
    server = Server(tmp_path)
    yield server
    server.stop()


@pytest.fixture
def server(stopped_server):
    stopped_server.start()
    return stopped_server


@pytest.fixture
def run_site(stopped_server):
    sites = []

    def run_site(keys):
        sites.append(RunningSite(stopped_server.address, keys))
        return sites[-1]

    yield run_site
    for site in sites:
        site.stop()


def content_of(size):
    numbers = np.random.default_rng(size).integers(256, size=size, dtype=np.uint8)
    return RecordDict({"arrays": ArrayRecord({"all": Array(numbers)}), "config": ConfigRecord()})


def test_a_small_message_takes_one_call_each_way_and_a_large_one_arrives_whole(server, run_site):
    run_site(server.admit("north"))
    wait_until(lambda: fleet.PULL in server.gate_calls)
    for size in (1000, 3 * parcels.MAX_INLINE_BYTES):
        server.gate_calls.clear()
        content = content_of(size)
        (reply,) = server.replies(server.send("north", content))
        assert reply.content["arrays"]["all"].data == content["arrays"]["all"].data
        wait_until(lambda: fleet.PULL in server.gate_calls)
        is_inline = sorted(server.gate_calls) == [fleet.PULL, fleet.PUSH]
        assert is_inline == (size == 1000)

    # Once its pushes have expired, the SuperLink keeps nothing of messages that were answered.
    BareSite(server, server.admit("south"))
    (kept_id,) = server.send("south", content_of(1))
    for session in server.state._object_push_sessions.values():
        session.expires_at = datetime.now(UTC)
    superlink.forget_old_pushes(server.state)
    assert list(server.state.object_store.store) == [kept_id]
    assert len(server.state._object_push_sessions) == 1


def test_a_message_is_repeated_until_its_site_names_it_and_a_reply_may_be_repeated(server):
    north = BareSite(server, server.admit("north"))
    south = BareSite(server, server.admit("south"))
    (first_id,) = server.send("north", content_of(1))
    (second_id,) = server.send("north", content_of(2))
    first = north.node.pull("")
    assert first.id == north.node.pull("").id == first_id

    thief = fleet.FleetNode(south.client.post, server.node_of("north"))
    with pytest.raises(ConnectionProblem, match="no longer knows this site"):
        thief.pull("")
    assert north.node.pull(first_id).id == second_id

    for size in (1, parcels.MAX_INLINE_BYTES + 1):
        message = north.node.complete(first)
        (reply,) = parcels.pack([Message(content_of(size), reply_to=message)])
        north.node.push(reply)
        north.node.push(reply)
        (received,) = server.replies([first.id])
        assert received.content["arrays"]["all"].shape == (size,)
        first = north.node.pull(first_id)


def test_a_pull_of_a_gate_that_has_died_takes_no_message(server):
    north = BareSite(server, server.admit("north"))
    node_id = server.node_of("north")
    with closing(GateClient(server.link, server.folder / "north")) as dead_gate:
        impatient = fleet.FleetNode(partial(dead_gate.post, timeout=0.3), node_id)
        with pytest.raises(ConnectionProblem, match="no answer came in time"):
            impatient.pull("")
    (message_id,) = server.send("north", content_of(1))
    assert north.node.pull("").id == message_id


def test_a_stalled_or_malformed_upload_costs_no_other_reply(server):
    sites = {name: BareSite(server, server.admit(name)) for name in ("stalls", "garbles", "good")}

    def answer(name):
        node = sites[name].node
        message = node.complete(node.pull(""))
        content = Reply(values={name: {}}).to_record()
        content["padding"] = content_of(parcels.MAX_INLINE_BYTES + len(name))["arrays"]
        (parcel,) = parcels.pack([Message(content, reply_to=message)])
        if name == "stalls":
            parcel.pieces.clear()
        if name == "garbles":
            del parcel.tree.children[0].children[:]
        node.push(parcel)

    calls = [(server.node_of(name), Call("train", sites={name: ()})) for name in sites]
    transport = Transport(server.grid, deployed=list(sites), timeout=0.5)
    stalled, garbled, good = transport.call(calls, lambda: list(map(answer, sites)))
    assert stalled.failures == {"stalls": "no reply came within 0.5 s"}
    assert "cannot be read" in garbled.failures["garbles"]
    assert good.values == {"good": {}}


def test_the_server_does_not_wait_for_a_call_that_died_with_a_restarted_site(server, monkeypatch):
    monkeypatch.setattr(gate, "_PULL_GAP_SECONDS", 0.1)
    keys = server.admit("north")
    killed = BareSite(server, keys)
    message_ids = server.send("north", content_of(1))
    killed.node.pull("")
    restart = threading.Thread(target=BareSite, args=[server, keys])
    restart.start()
    (reply,) = server.replies(message_ids)
    restart.join()
    assert reply.has_error()
    assert [node.name for node in server.grid.get_nodes()] == ["north"]


def test_a_second_process_cannot_slip_in_between_two_pulls_of_the_first(server, monkeypatch):
    monkeypatch.setattr(gate, "_PULL_GAP_SECONDS", 60)
    keys = server.admit("north")
    first = BareSite(server, keys)
    (message_id,) = server.send("north", content_of(1))
    first.node.pull("")
    with ThreadPoolExecutor() as pool:
        second = pool.submit(BareSite, server, keys)
        wait_until(lambda: server.gate_calls.count(fleet.ACTIVATE) == 2)
        next_pull = pool.submit(first.node.pull, message_id)
        refusal = second.exception()
        (next_id,) = server.send("north", content_of(2))
    assert "another process is connected" in str(refusal)
    assert next_pull.result().id == next_id


def test_a_site_outlasts_a_malformed_call_and_a_reply_that_is_too_late(server, caplog):
    north = BareSite(server, server.admit("north"))
    site = Connection(server.address, None, lambda is_well: None)
    session = connection._Session(north.client, server.node_of("north"))
    server.send("north", content_of(parcels.MAX_INLINE_BYTES + 1))
    garbled = north.node.pull("")
    del garbled.tree.children[0].children[:]
    site._reply(session, garbled, pytest.fail)
    assert "A call could not be read" in caplog.text

    server.send("north", content_of(1))
    parcel = north.node.pull(garbled.id)
    parcel.head.metadata.created_at = time.time()
    parcel.head.metadata.ttl = 0.3

    def answer_late(message):
        wait_until(lambda: time.time() > parcel.expires_at)
        return Message(message.content, reply_to=message)

    site._reply(session, parcel, answer_late)
    assert "stopped waiting for it" in caplog.text
    assert fleet.PUSH not in server.gate_calls


def test_keys_are_admitted_and_revoked_while_the_gate_runs(server, run_site, caplog):
    caplog.set_level(logging.INFO, "fedsift")
    north_keys = server.admit("north")
    run_site(north_keys)
    south_keys = server.admit("south")
    south_key = (server.keys / "sites/south.pub").rename(server.folder / "south.pub")
    south = run_site(south_keys)
    wait_until(lambda: south.health == [False])
    assert f"The server at {server.address} refuses: it does not admit this" in caplog.text
    with pytest.raises(ConnectionProblem, match="does not admit"):
        connected_sites(server.address, south_keys)

    shutil.copy(south_key, server.keys / "sites")
    wait_until(lambda: connected_sites(server.address, north_keys) == ["north", "south"])
    assert south.health == [False, True]
    with pytest.raises(ConnectionProblem, match="another process is connected"):
        BareSite(server, north_keys)

    message = Message(content_of(1), server.node_of("south"), "query", ttl=60)
    (server.keys / "sites/south.pub").unlink()
    assert connected_sites(server.address, server.keys) == ["north"]
    (reply,) = server.replies(list(server.grid.push_messages([message])))
    assert flower.says_node_has_gone(reply)
    wait_until(lambda: south.health == [False, True, False])

    shutil.copy(south_key, server.keys / "sites")
    (reply,) = server.replies(server.send("south", content_of(2)))
    assert reply.has_content()


def test_an_idle_site_that_is_revoked_is_told_and_leaves_the_run(server, run_site, monkeypatch):
    monkeypatch.setattr(superlink, "SITE_HOLD_SECONDS", 3600)
    north = run_site(server.admit("north"))
    wait_until(lambda: fleet.PULL in server.gate_calls)
    (server.keys / "sites/north.pub").unlink()
    wait_until(lambda: north.health == [True, False])
    assert not list(server.grid.get_nodes())


def test_an_idle_site_waits_quietly_through_the_servers_restarts(stopped_server, run_site, caplog):
    caplog.set_level(logging.INFO, "fedsift")
    server = stopped_server
    site = run_site(server.admit("north"))
    for runs in range(2):
        wait_until(lambda runs=runs: len(site.health) == 2 * runs + 1)
        server.start()
        (reply,) = server.replies(server.send("north", content_of(1)))
        assert reply.has_content()
        server.stop()
    wait_until(lambda: len(site.health) == 5)
    waiting = f"Waiting for the server at {server.address} to start."
    connected = f"Connected to the server at {server.address}."
    said = [record.message for record in caplog.records if record.name.startswith("fedsift")]
    assert said == [waiting, connected, waiting, connected, waiting]
    assert all(site.health)


def answer_in_plain_text(listener):
    caller, _ = listener.accept()
    with caller:
        caller.recv(4096)
        caller.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")


def test_a_failure_names_the_address_and_the_cause(server, tmp_path, monkeypatch):
    keys = server.admit("north")

    def problem_at(address, keys):
        with pytest.raises(ConnectionProblem, match=f"The server at {address} ") as caught:
            connected_sites(address, keys)
        return caught.value

    assert problem_at(f"localhost:{free_port()}", keys).server_is_down

    other_authority = write_server_keys(tmp_path / "other", "localhost")
    write_site_keys(tmp_path / "misled", other_authority, "north", tmp_path / "unused.pub")
    untrusted = problem_at(server.address, tmp_path / "misled")
    assert "a certificate that this folder does not trust" in str(untrusted)
    assert not untrusted.is_transient

    with socket.create_server(("127.0.0.1", 0)) as other_service:
        threading.Thread(target=answer_in_plain_text, args=[other_service]).start()
        _, port = other_service.getsockname()
        assert "does not use TLS" in str(problem_at(f"localhost:{port}", keys))
    assert "not a gate" in str(problem_at(server.link, keys))

    proxy = f"127.0.0.1:{free_port()}"
    monkeypatch.setenv("https_proxy", f"http://user:secret@{proxy}")
    monkeypatch.setenv("no_proxy", "")
    assert connected_sites(server.address, keys) == []
    behind_proxy = str(problem_at("server.invalid:9092", keys))
    assert f"through the proxy {proxy}" in behind_proxy
    assert "secret" not in behind_proxy


@pytest.mark.parametrize(("seconds", "cause"), [(60, "ahead of"), (-600, "behind")])
def test_a_wrong_clock_or_signature_is_refused(tmp_path, monkeypatch, seconds, cause):
    class WrongClock(datetime):
        @classmethod
        def now(cls, zone):
            return datetime.now(zone) + timedelta(seconds=seconds)

    key = GateClient("localhost:1", None).key
    right = fleet.signed_headers(key)
    with monkeypatch.context() as patch:
        patch.setattr(fleet, "datetime", WrongClock)
        skewed = fleet.signed_headers(key)
    assert fleet.signer_of(right) == fleet.public_bytes(key)
    with pytest.raises(PermissionError, match=cause):
        fleet.signer_of(skewed)
    for forged in ({}, skewed | {"flwr-timestamp": right["flwr-timestamp"]}):
        with pytest.raises(PermissionError, match="not signed"):
            fleet.signer_of(forged)


def test_a_reply_is_pushed_again_through_an_outage_until_it_is_too_late():
    class FlakyClient:
        def __init__(self, *problems):
            self.problems = list(problems)

        def post(self, call, body):
            if self.problems:
                raise self.problems.pop()
            return b"stored"

    outage = ConnectionProblem("down", is_transient=True)
    later = time.time() + 60
    assert connection._post_until(later, FlakyClient(outage, outage), "push", b"") == b"stored"
    for deadline, problem in [(0, outage), (later, ConnectionProblem("refused"))]:
        with pytest.raises(ConnectionProblem):
            connection._post_until(deadline, FlakyClient(problem), "push", b"")


def test_the_health_port_follows_the_sites_health():
    port = free_port()
    health = HealthPort(port)
    for is_well in (True, True, False, True, False):
        health.set_open(is_well)
        with socket.socket() as probe:
            assert (probe.connect_ex(("127.0.0.1", port)) == 0) == is_well
