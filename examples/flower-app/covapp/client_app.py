"""A stock ClientApp. `FedCovaClient` supplies the loss, the corrected labels and covariances."""

import torch
from flwr.clientapp import ClientApp

from covapp import task
from fedsift.flower import FedCovaClient

app = ClientApp()


def make_client(message, context, network):
    """Return this node's `FedCovaClient`, which loads the server's weights into the network."""
    partition = context.node_config["partition-id"]
    partitions = context.node_config["num-partitions"]
    return FedCovaClient(message, context, network, task.loader(partition, partitions))


@app.train()
def train(message, context):
    """Train for one epoch, on the client's loader and with its loss."""
    network = task.network()
    client = make_client(message, context, network)
    optimizer = torch.optim.SGD(network.parameters(), lr=0.1, momentum=0.9)
    for rows, labels in client.loader:
        optimizer.zero_grad()
        loss = client.loss(network(rows), labels)
        loss.backward()
        optimizer.step()
    return client.reply(loss=loss.item())


@app.query()
def query(message, context):
    """Answer the strategy's queries, which serve its covariances and its corrector."""
    return make_client(message, context, task.network()).answer()
