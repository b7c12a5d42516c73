"""FedAvg and FedSGD, against training on the pooled rows."""

from pathlib import Path

import torch
from safetensors.torch import load_file

from fedsift.client.context import TaskContext
from fedsift.core.tensors import strip_prefix
from fedsift.models.networks.network import state_of

SMALL = {"rounds": 4, "sites.count": 3, "data.limit": 300}


def test_fedavg_is_the_row_weighted_mean_of_the_sites_networks(run, monkeypatch):
    trained = []

    def recording(context, network, loss, fit=TaskContext.fit):
        rows, summed = fit(context, network, loss)
        trained.append((state_of(network), rows))
        return rows, summed

    monkeypatch.setattr(TaskContext, "fit", recording)

    result = run(SMALL, "strategy.name=fedavg", rounds=1)

    model = strip_prefix("network", load_file(Path(result["out"], "model.safetensors")))
    for name in ("head.0.weight", "head.1.running_var"):
        mean = sum(state[name] * rows for state, rows in trained) / 300
        torch.testing.assert_close(model[name], mean)
    assert model["head.1.num_batches_tracked"].dtype == torch.int64


def test_fedsgd_takes_the_pooled_step_however_rows_are_shared(run):
    settings = SMALL | {"strategy.name": "fedsgd", "model.name": "shallow", "noise.kind": "none"}
    settings |= {"trainer.optimizer": "sgd", "trainer.learning-rate": 0.5}
    shared, pooled = (
        load_file(Path(result["out"], "model.safetensors"))
        for result in (run(settings), run(settings, "sites.count=1", "trainer.batch-size=0"))
    )
    torch.testing.assert_close(shared, pooled)
