"""Frozen, constant and bfloat16 tensors under `fedsift.flower`."""

import torch
from flwr.clientapp import ClientApp
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from fedsift.flower import FedCova, FedCovaClient
from tests.flower.test_flower import NODES, started


class Net(nn.Module):
    """Each one has frozen values of its own, until it is given the server's."""

    def __init__(self):
        super().__init__()
        self.frozen, self.last = nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 4)
        self.register_buffer("order", torch.tensor([2**60 + 1]))

    def forward(self, rows):
        return self.last(self.frozen(rows).to(self.last.weight.dtype)).float()


def test_frozen_tensors_reach_each_node_once_and_never_return():
    app, server, down, up = ClientApp(), Net(), [], []
    labels = torch.arange(30) % 3
    loader = DataLoader(TensorDataset(torch.eye(4)[labels], labels), 30)

    def helper(message, context):
        network = Net()
        network.last.bfloat16()
        client = FedCovaClient(message, context, network, loader)
        down.append("frozen.weight" in message.content["arrays"])
        assert network.frozen.weight.equal(server.frozen.weight)
        return client, network

    @app.train()
    def train(message, context):
        client, network = helper(message, context)
        for rows, given in client.loader:
            client.loss(network(rows), given).backward()
            torch.optim.SGD(network.last.parameters(), lr=0.1).step()
        reply = client.reply()
        up.extend(reply.content["arrays"])
        return reply

    app.query()(lambda message, context: helper(message, context)[0].answer())
    app.evaluate()(lambda message, context: helper(message, context)[0].reply())
    result, _ = started(FedCova(3), app, server, 2)

    assert sum(down) == NODES < len(down)
    assert set(up) == {"last.weight", "last.bias"}
    final = result.arrays.to_torch_state_dict()
    assert list(final) == list(server.state_dict())
    assert final["frozen.weight"].equal(server.frozen.weight)
    assert final["order"].equal(server.order)
    assert not final["last.weight"].equal(server.last.weight)
