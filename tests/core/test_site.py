"""All that a trainer or a strategy's task can reach, object by object."""

import gc
from types import FunctionType, ModuleType

import numpy as np
import pandas as pd
import pytest
import torch

from fedsift import plugin
from fedsift.client.context import TaskContext
from fedsift.client.node import Node
from fedsift.client.trainers.labelprop import LabelProp
from fedsift.data.dataset import Dataset
from fedsift.data.sheet import Sheet
from fedsift.data.site_data import SiteData
from fedsift.data.tables import Table
from fedsift.evaluation import scoring

HOLDERS = (Node, SiteData, Sheet, Table, Dataset, scoring.Scorer, scoring.Truth, pd.DataFrame)


def reachable(*roots):
    """Follow attributes, items, closures and the arrays behind views, but not imports."""
    seen, waiting = {}, list(roots)
    while waiting:
        if id(found := waiting.pop()) in seen or isinstance(found, type | ModuleType):
            continue
        seen[id(found)] = found
        if isinstance(found, FunctionType):
            waiting += [found.__closure__, found.__defaults__, found.__dict__]
        else:
            waiting += [*gc.get_referents(found), found.base if type(found) is np.ndarray else None]
    return list(seen.values())


def leaks(objects, truth):
    """Return what holds the truth: by its type, or as labels that begin like it."""
    found = [type(each).__name__ for each in objects if isinstance(each, HOLDERS)]
    tensors = [each.detach().numpy() for each in objects if torch.is_tensor(each)]
    for array in [*tensors, *(each for each in objects if type(each) is np.ndarray)]:
        labels = array.argmax(1) if array.ndim == 2 and array.dtype == bool else array
        if labels.ndim == 1 and len(labels) > 20 and np.array_equal(labels, truth[: len(labels)]):
            found.append("labels")
    return found


@pytest.fixture
def walked(audit, blobs, monkeypatch):
    """Run on a table with a column of true labels. Return what was reached, and the truths."""
    table = blobs(list("abc") * 40).assign(truth=lambda t: t["label"])
    table.loc[::4, "label"], table.loc[1::9, "label"] = "a", ""
    seen, truths, of = [], {}, scoring.Truth.of

    def spy(owner, name, site_of):
        original = getattr(owner, name)

        def spying(*arguments, **more):
            seen.append((site_of(*arguments).name, reachable(*arguments)))
            return original(*arguments, **more)

        monkeypatch.setattr(owner, name, spying)

    spy(LabelProp, "loss", lambda trainer, network, batch: batch.site)
    spy(LabelProp, "soft_labels", lambda trainer, site, model: site)
    spy(LabelProp, "predict", lambda trainer, site, probabilities: site)
    spy(TaskContext, "network", lambda context, weights: context.site)
    monkeypatch.setattr(scoring.Truth, "of", lambda s, y: truths.setdefault(s.name, of(s, y)))

    def walked(strategy):
        settings = "data.true-label=truth trainer.name=labelprop model.hidden=8 rounds=2"
        result = audit(table, *settings.split(), f"strategy.name={strategy}", label="label")
        assert not [note for note in result["notes"] if "left out" in note]
        return seen, truths

    return walked


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["sift", "fedcova"])
def test_no_path_leads_from_a_trainer_or_a_task_to_true_or_held_out_labels(walked, strategy):
    seen, truths = walked(strategy)
    assert len(seen) > 10
    for site, objects in seen:
        assert leaks(objects, truths[site].labels) == []
        with_test_rows = truths[site].evidence.shape
        assert not [o for o in objects if type(o) is np.ndarray and o.shape == with_test_rows]


@pytest.mark.slow
def test_the_walk_finds_a_path_that_is_planted(walked, monkeypatch):
    nodes = []

    def noting_the_node(node, call, serve=Node.serve):
        nodes.append(node)
        return serve(node, call)

    def with_node(context, site, *arguments, init=TaskContext.__init__, **more):
        node = nodes[-1]
        site.cached("planted", lambda: lambda: node)
        init(context, site, *arguments, **more)

    monkeypatch.setattr(Node, "serve", noting_the_node)
    monkeypatch.setattr(TaskContext, "__init__", with_node)
    seen, truths = walked("fedavg")
    site, objects = seen[0]
    assert "Sheet" in leaks(objects, truths[site].labels)
    assert leaks(reachable([truths[site].labels[:30]]), truths[site].labels) == ["labels"] * 2


def test_no_path_leads_from_lazy_images_to_the_data_set_that_has_their_labels(run):
    dataset, reached = (
        torch.utils.data.TensorDataset(torch.rand(40, 1, 4, 4), torch.arange(40) % 2),
        [],
    )

    class Spy(plugin.Trainer):
        def loss(self, network, batch):
            reached.extend(map(id, reachable(self, batch)))
            return self.strategy_loss(network(batch.rows), batch.targets)

    run({"data.path": dataset, "trainer.name": Spy}, "noise.kind=flip", rounds=1)
    assert reached
    assert id(dataset) not in reached
