"""A stock ServerApp, with FedCova in FedAvg's place."""

import torch
from flwr.app import ArrayRecord, MetricRecord
from flwr.serverapp import ServerApp

from covapp import task
from fedsift.flower import FedCova

app = ServerApp()


@app.main()
def main(grid, context):
    """Run the rounds, and print the final accuracy and the number of corrected labels."""
    network = task.network().eval()
    rows, labels = task.test_rows()
    strategy = FedCova(task.CLASSES, fraction_evaluate=0.0)

    @torch.no_grad()
    def evaluate(round, arrays):
        if round == 0:  # there are no covariances yet
            return None
        network.load_state_dict(arrays.to_torch_state_dict())
        right = strategy.classify(network(rows)).argmax(1) == labels
        return MetricRecord({"accuracy": right.float().mean().item()})

    rounds = context.run_config["rounds"]
    result = strategy.start(grid, ArrayRecord(network.state_dict()), rounds, evaluate_fn=evaluate)
    accuracy = result.evaluate_metrics_serverapp[rounds]["accuracy"]
    relabelled = sum(line.get("relabelled", 0) for line in strategy.history.values())
    print(f"Test accuracy {accuracy:.3f}")
    print(f"Relabelled {relabelled}")
