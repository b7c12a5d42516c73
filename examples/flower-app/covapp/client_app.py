"""A stock ClientApp. The helper supplies the loss, the corrected labels and the covariances."""

import torch
from flwr.clientapp import ClientApp

from covapp import task
from fedsift.flower import FedCovaClient

app = ClientApp()


def helper(message, context, network):
    place = context.node_config["partition-id"], context.node_config["num-partitions"]
    return FedCovaClient(message, context, network, task.loader(*place))


@app.train()
def train(message, context):
    client = helper(message, context, network := task.network())
    optimizer = torch.optim.SGD(network.parameters(), lr=0.1, momentum=0.9)
    for rows, labels in client.loader:
        optimizer.zero_grad()
        (loss := client.loss(network(rows), labels)).backward()
        optimizer.step()
    return client.reply(loss=loss.item())


@app.query()
def query(message, context):
    return helper(message, context, task.network()).answer()
