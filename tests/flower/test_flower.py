"""FedCova in somebody else's Flower app. test_apps.py has the example under `flwr run`."""

from functools import partial
from pathlib import Path

import pytest
import torch
from flwr.app import ArrayRecord, Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.serverapp.strategy import DifferentialPrivacyServerSideFixedClipping
from torch.nn.functional import normalize, one_hot
from torch.utils.data import DataLoader

from fedsift import InputError, RunError
from fedsift.flower import FedCova, FedCovaClient
from fedsift.flower.records import tensors_in
from fedsift.methods.fedcova.covariance import Moments
from fedsift.runtime.grid import WorkerGrid
from fedsift.strategies.fedcova.algorithm import classifier_for

NODES = 4


@pytest.fixture
def task(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples" / "flower-app")
    torch.manual_seed(0)
    return __import__("covapp.client_app").task


def started(strategy, app, network, rounds):
    """Return the result, and each node's context. Every message is serialised."""

    def send(context, message):
        def wire(message):
            return message_from_proto(message_to_proto(message))

        try:
            reply = wire(app(wire(message), context))
        except ValueError as error:
            reply = Message(Error(0, str(error)), reply_to=message)
        return lambda: reply

    places = [{"partition-id": n, "num-partitions": NODES} for n in range(NODES)]
    contexts = [Context(1, 2, place, RecordDict(), {}) for place in places]
    grid = WorkerGrid([partial(send, context) for context in contexts])
    return strategy.start(grid, ArrayRecord(network.state_dict()), rounds), contexts


@pytest.mark.slow
@pytest.mark.parametrize("external", [None, 1])
def test_the_example_learns_and_corrects_its_noisy_nodes(task, external):
    from covapp.client_app import app

    strategy = FedCova(10, fraction_evaluate=0.0, external=external)
    result, contexts = started(strategy, app, network := task.network(), 8)
    network.eval().load_state_dict(result.arrays.to_torch_state_dict())
    rows, labels = task.test_rows()
    assert (strategy.classify(network(rows)).argmax(1) == labels).float().mean() > 0.9

    features, current = [], []
    for place, context in enumerate(contexts):
        rows, given = task.loader(place, NODES).dataset.tensors
        features.append(normalize(network(rows)).detach())
        current.append(tensors_in(context.state).get("labels", given))
        truth = task.digits()[1][task.TEST_ROWS + place :: NODES]
        assert (current[-1] == truth).float().mean() > 0.85
    pooled = Moments.of(torch.cat(features), one_hot(torch.cat(current)).float())
    expected = classifier_for(strategy.settings, pooled)(features[0])
    torch.testing.assert_close(strategy.classifier(features[0]), expected, rtol=1e-3, atol=1e-3)
    assert sum(line.get("relabelled", 0) for line in strategy.history.values()) > 300


@pytest.mark.slow
def test_rows_may_be_dicts_and_nodes_may_evaluate(task):
    app = ClientApp()

    def helper(message, context):
        rows = task.loader(context.node_config["partition-id"], NODES).dataset
        loader = DataLoader([{"x": x, "y": y} for x, y in rows], 512)
        return FedCovaClient(message, context, network, loader, keys=("x", "y"))

    @app.train()
    def train(message, context):
        (batch,) = (client := helper(message, context)).loader
        assert client.labels is None or batch["y"].equal(client.labels)
        return client.reply(corrected=int(client.labels is not None))

    @app.evaluate()
    def evaluate(message, context):
        client, (rows, labels) = helper(message, context), task.test_rows()
        right = client.classify(network.eval()(rows)).argmax(1) == labels
        return client.reply(accuracy=right.float().mean().item())

    network = task.network()
    with pytest.raises(RunError, match=r"needs an @app\.query"):
        started(FedCova(10), app, network, 1)
    app.query()(lambda message, context: helper(message, context).answer())
    result, _ = started(FedCova(10, guard=False), app, network, 4)
    assert result.train_metrics_clientapp[4]["corrected"] > 0
    assert result.evaluate_metrics_clientapp[4]["accuracy"] > 0.3


def test_inside_a_wrapper_it_refuses_before_any_node_is_asked(task):
    wrapped = DifferentialPrivacyServerSideFixedClipping(FedCova(10), 1.0, 1.0, NODES)
    with pytest.raises(InputError, match="cannot run inside another strategy"):
        started(wrapped, lambda *_: pytest.fail("a node was asked"), task.network(), 1)


def test_bad_arguments_are_named():
    with pytest.raises(InputError, match="tolerance"):
        FedCova(10, tolerance=-1)
    with pytest.raises(TypeError, match="tolerence"):
        FedCova(10, tolerence=1)


def test_published_sets_the_papers_corrector_unless_an_option_says_otherwise():
    settings = FedCova(3, published=True, external=2).settings
    assert (settings.temperature, settings.guard, settings.external) == (10, False, 2)
