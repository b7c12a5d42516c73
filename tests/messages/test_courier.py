import numpy as np
import pytest
import torch
from flwr.app import Error, Message, RecordDict
from flwr.proto.node_pb2 import NodeInfo

import fedsift
from fedsift.data.traits import Member
from fedsift.engines.grid import WorkerGrid
from fedsift.engines.worker import Worker
from fedsift.messages.courier import Courier
from fedsift.messages.link import ROLL_CALL, Link
from fedsift.messages.records import Order, Reply, Request, shapes_of
from fedsift.strategies.fedavg import FedAvgRole

SMALL = {"rounds": 4, "sites.count": 3, "data.limit": 300, "strategy.name": "fedavg"}
DAMAGE = {
    "NaN": lambda tensor: tensor * float("nan"),
    "too large": lambda tensor: tensor + 1e30,
    "shape": lambda tensor: tensor[:1],
    "ZeroDivisionError": lambda tensor: 1 / 0,
}


def sabotage(monkeypatch, damage, when):
    train = FedAvgRole.train

    def damaged(role, site):
        answer = train(role, site)
        if when(site.name, role.request.round):
            answer.sums["network.head.0.weight"] = damage(answer.sums["network.head.0.weight"])
        return answer

    monkeypatch.setattr(FedAvgRole, "train", damaged)


def test_a_bad_update_is_left_out_and_named_and_harms_nothing(run, monkeypatch):
    hashes = set()
    for cause, damage in DAMAGE.items():
        with monkeypatch.context() as patch:
            sabotage(patch, damage, lambda site, round: site == "site-1")
            result = run(SMALL)
        note = result["notes"][-1]
        assert note.startswith("site-1 was left out")
        assert cause in note
        hashes.add(result["model_sha256"])
    assert len(hashes) == 1  # the same model as when the site sends nothing at all


def test_a_bad_update_is_left_out_where_the_server_holds_each_network(run, metrics, monkeypatch):
    sabotage(monkeypatch, DAMAGE["NaN"], lambda site, round: site == "site-1")
    for line in metrics(run(SMALL, "strategy.name=median", rounds=2)):
        assert (line["sites"], list(line["failed"])) == (2, ["site-1"])


def test_a_round_in_which_every_site_fails_leaves_the_model_as_it_was(run, metrics, monkeypatch):
    sabotage(monkeypatch, DAMAGE["NaN"], lambda site, round: round == 3)
    lines = metrics(run(SMALL))
    assert lines[2]["accuracy"] == lines[1]["accuracy"]
    assert "unchanged" in lines[2]["note"]
    assert len(lines[2]["failed"]) == lines[3]["sites"] == 3


def test_failures_that_persist_end_the_run(run, monkeypatch):
    sabotage(monkeypatch, DAMAGE["NaN"], lambda site, round: round > 1)
    with pytest.raises(fedsift.RunError, match=r"3 round.*NaN"):
        run(SMALL)


def node(site, answer):
    """A node that hosts one site, and answers every request but the roll call as it is told."""

    def send(message):
        if Order.from_record(message.content).request.task == ROLL_CALL:
            return lambda: Message(Reply({}, {site: {}}, {}).to_record(), reply_to=message)
        return lambda: Message(answer, reply_to=message)

    return send


MOMENTS = {
    "moments.counts": torch.tensor([3.0, 0]),
    "moments.triangles": torch.tensor([[2.0, 1, 1], [0, 0, 0]]),
}
SOUND = MOMENTS | {"x": torch.tensor([1.0, 2.0]), "gram": torch.eye(2)}


def said(site, sums=(), **figures):
    sums = SOUND | {name: torch.tensor(value) for name, value in dict(sums).items()}
    return Reply(sums, {site: {"rows": 3} | figures}, {}, saved=[site]).to_record()


def exchange(answers, quorum=0.5):
    link = Link(WorkerGrid([node(*each) for each in answers.items()]), deployed=list(answers))
    member = Member(trainer="ce", rows=3, labelled=3, counts=[3, 0])
    courier = Courier(link, dict.fromkeys(answers, member), quorum)
    return courier, courier.exchange(Request("train", expects=shapes_of(SOUND), tells=["rows"]))


def with_scatter(triangle):
    return said("bad", {"moments.triangles": [triangle, [0.0, 0, 0]]})


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (said("bad", {"x": [1.0, float("nan")]}), "NaN"),
        (said("bad", {"x": [1.0, 1e30]}), "too large"),
        (said("bad", {"x": [1.0, 2, 3]}), "shape"),
        (said("bad", {"x": [1, 2]}), "type"),  # which would pass for a sum in fixed point
        (said("bad", {"x": [True, False]}), "type"),
        (said("bad", {"y": [1.0, 2]}), "not asked for"),
        (said("bad", {"gram": [[2.0, 1], [0, 1]]}), "not symmetric"),
        (with_scatter([2.0, 2, 1]), "not positive semi-definite"),
        (with_scatter([20.0, 1, 1]), "too large for its counts"),
        (said("bad", {"moments.counts": [3.0, -1]}), "negative"),
        (said("bad", {"moments.counts": [3.0, 9]}), "more rows than the site"),
        *((said("bad", rows=rows), "rows is not") for rows in (4, -1, 2.5, "3", None, [3])),
        (said("bad", loss=float("inf")), "loss is not"),
        (said("bad", counts=[3, 1]), "counts is not"),
        (said("bad", confusions=[0, 2, 1]), "confusions is not"),
        (said("bad", set_classes=[0], set_sizes=[2], set_rows=[3]), "do not add up"),
        (said("bad", name="other"), "not asked for"),
        (Reply(SOUND, {"bad": {}}, {}).to_record(), "rows is missing"),
        (said("good"), "not asked about"),
        (Reply({}, {}, {}).to_record(), "no answer"),
        (Reply({}, {}, {"bad": "full\x1b[2J"}, disk_failed=True).to_record(), "full[2J"),
        (RecordDict(), "cannot be read"),
        (Error(0, "it crashed"), "it crashed"),
    ],
)
def test_the_server_checks_each_nodes_reply(answer, cause):
    courier, reply = exchange({"bad": answer, "good": said("good")})
    assert reply.sums["x"].tolist() == [1, 2]
    assert (list(reply.figures), list(reply.failures)) == (["good"], ["bad"])
    assert cause in reply.failures["bad"]
    assert list(courier.versions) == ["good"]


def test_short_of_the_quorum_no_answer_counts_and_no_site_moves_on():
    answers = {"a": said("a"), "b": said("b"), "c": Error(0, "it crashed")}
    assert list(exchange(answers, 2 / 3)[1].figures) == ["a", "b"]
    courier, reply = exchange(answers, 0.7)
    assert (reply.sums, reply.figures, courier.versions) == ({}, {}, {})
    assert "Only 2 of 3 sites answered, and sites.quorum asks for 3" in courier.last_trouble()


def test_a_slow_node_is_given_up_and_a_named_one_speaks_only_for_its_site():
    class Grid(WorkerGrid):
        def get_nodes(self):
            return [
                NodeInfo(node_id=2, name="a"),
                NodeInfo(node_id=3, name="b"),
                NodeInfo(node_id=4),
            ]

        def pull_messages(self, ids):
            known = super().pull_messages([id for id in ids if id in self._pending])
            return [reply for reply in known if reply.metadata.src_node_id != 3]

    grid = Grid([node("a", said("a")), node("b", said("b")), node("a", said("a", rows=0))])
    members = dict.fromkeys("abc", Member(trainer="ce", rows=3, counts=[0, 0]))
    courier = Courier(Link(grid, deployed=list(members), timeout=0.05), members)
    reply = courier.exchange(Request("train", expects=shapes_of(SOUND)))
    assert reply.figures == {"a": {"rows": 3}}
    assert reply.failures == {"b": "no reply came within 0.05 s", "c": "it is not connected"}


def test_simulated_faults_follow_their_chances_and_the_seed(run, metrics):
    faults = {"dropout": 0.2, "stragglers": 0.5, "delay": 30, "timeout": 30, "count": 10}
    first, second = (run(SMALL, "model.hidden=8", sites=faults, rounds=30) for _ in range(2))
    assert first["model_sha256"] == second["model_sha256"]
    reasons = [reason for line in metrics(first) for reason in line.get("failed", {}).values()]
    assert sum("dropped out" in r for r in reasons) / 300 == pytest.approx(0.2, abs=0.06)
    assert sum("took" in r for r in reasons) / 300 == pytest.approx(0.4 / np.e, abs=0.05)
    for line in metrics(first):
        answered = 10 - len(line.get("failed", ()))
        assert line["sites"] == (answered if answered >= 5 else 0)
    assert all("relabel" in site for site in first["sites"])


@pytest.mark.parametrize(
    "settings",
    [
        *(f"strategy.name={name}" for name in ("fedcova", "fedavg", "fedsgd", "solo")),
        *(f"strategy.name={name}" for name in ("fedcorr", "fednoro", "rofl", "fedned")),
        *(f"trainer.name={name}" for name in ("pta", "clex", "labelprop noise.kind=missing")),
        "audit.judge=kernel audit.all-rows=true",
        "strategy.name=ridge model.hidden=16 trainer.max-sets=2",
    ],
)
def test_nothing_that_reaches_the_server_grows_with_the_rows(run, monkeypatch, settings):
    handle, seen = Worker.handle, []

    def listen(worker, message):
        answer = handle(worker, message)
        reply = Reply.from_record(answer.content)
        seen[-1] |= {(name, tensor.shape) for name, tensor in reply.sums.items()}
        for figures in reply.figures.values():
            seen[-1] |= {(name, np.shape(value)) for name, value in figures.items()}
        return answer

    monkeypatch.setattr(Worker, "handle", listen)
    for rows in (200, 400):
        seen.append(set())
        run(SMALL, *settings.split(), f"data.limit={rows}")
    assert seen[0] == seen[1] != set()
