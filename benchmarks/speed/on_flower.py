"""Stock Flower: its FedAvg and its simulation engine, with data and model cached in each actor."""

import sys
import time
from functools import cache

import torch
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.simulation import run_simulation

from benchmarks.speed.work import accuracy, open_work


@cache
def cached(folder: str) -> tuple:
    """Return the work, the model and the sites' rows, loaded once in each actor."""
    torch.set_num_threads(1)
    work = open_work(folder)
    return work, work.model(), work.sites()


def train(message: Message, context: Context) -> Message:
    """Train at one site, as the ClientApp."""
    work, model, sites = cached(message.content["config"]["folder"])
    images, labels = sites[context.node_config["partition-id"]]
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    work.train(model, images, labels)
    content = {
        "arrays": ArrayRecord(model.state_dict()),
        "metrics": MetricRecord({"num-examples": len(labels)}),
    }
    return Message(RecordDict(content), reply_to=message)


def main(folder: str) -> None:
    """Do the folder's work, and report when each round ended."""
    work = open_work(folder)
    torch.set_num_threads(work["workers"])
    model = work.model()
    test_rows = work.rows("test")
    ends = []
    accuracies = []
    client = ClientApp()
    client.train()(train)
    server = ServerApp()

    def evaluate(round: int, arrays: ArrayRecord) -> None:
        if round:
            model.load_state_dict(arrays.to_torch_state_dict())
            accuracies.append(accuracy(model, *test_rows))
            ends.append(time.time())

    @server.main()
    def serve(grid: Grid, context: Context) -> None:
        fedavg = FedAvg(work["sites.fraction"], 0.0, min_available_nodes=work["sites.count"])
        fedavg.min_train_nodes = len(work.participants[0])
        first = ArrayRecord(model.state_dict())
        config = ConfigRecord({"folder": folder})
        fedavg.start(grid, first, work["rounds"], train_config=config, evaluate_fn=evaluate)

    backend = {
        "client_resources": {"num_cpus": 1, "num_gpus": 0},
        "init_args": {"num_cpus": work["workers"], "include_dashboard": False},
    }
    run_simulation(server, client, work["sites.count"], backend_config=backend)
    work.report(ends, accuracies[-1])


if __name__ == "__main__":
    # Under its own name, the actors import this module and so keep its cache.
    from benchmarks.speed import on_flower

    on_flower.main(sys.argv[1])
