"""Data as researchers hold it in Python: arrays, tensors, data sets and graphs."""

import json
import random

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from scipy import sparse
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

import fedsift
from fedsift import InputError
from fedsift.config.parse import parse
from fedsift.core import lazy_rows
from fedsift.data.readers.python_objects import Inputs
from fedsift.sim.simulation import simulate

QUICK = {"strategy.name": "fedavg", "rounds": 3, "audit.judge": "model", "sites.count": 2}
LABELS = np.arange(120) % 3


def simulated(settings):
    inputs = Inputs()
    return simulate(parse(inputs.taken_from(settings)), inputs.frames)


@pytest.fixture
def images():
    """Normalised floats in five channels, of which the label's is raised."""
    noise = np.random.default_rng(0).normal(size=(120, 5, 4, 4))
    return (noise + 2 * np.eye(5)[LABELS][:, :, None, None]).astype(np.float32)


@pytest.fixture
def watching():
    """A factory whose networks note the batches that they train on."""

    class Watching(nn.Linear):
        def forward(self, rows):
            factory.seen += [rows.clone()] * self.training
            return super().forward(rows.flatten(1))

    def factory(input_shape, outputs):
        return Watching(int(np.prod(input_shape)), outputs)

    factory.seen = []
    return factory


class Shaken(Dataset):
    """Its transform draws from each of the three global generators."""

    def __init__(self, images):
        self.images = images

    def __len__(self):
        return len(self.images)

    def __getitem__(self, n):
        shift = (torch.rand(()) + np.random.rand() + random.random()) / 10  # noqa: NPY002
        return torch.from_numpy(self.images[n]) + shift, int(LABELS[n])


def test_float_images_reach_the_network_unchanged(run, images, watching):
    data = {"data.path": (images[:90], LABELS[:90]), "data.test": (images[90:], LABELS[90:])}
    result = run(QUICK, data, {"model.name": watching, "audit.judge": "kernel"})
    assert {row.numpy().tobytes() for row in torch.cat(watching.seen)} == set(
        map(bytes, images[:90])
    )
    model = fedsift.load(result["out"], model=watching)
    assert (
        (model.predict(images[90:])["predicted"] == LABELS[90:]).mean() == result["accuracy"] > 0.9
    )
    built_in = fedsift.load(run(QUICK, data)["out"])
    with pytest.raises(InputError, match="trained on normalised images"):
        built_in.predict(np.zeros((2, 4, 4), np.uint8))


def test_a_datasets_transform_is_drawn_anew_each_epoch_and_follows_the_seed(run, images, watching):
    settings = QUICK | {"data.path": Shaken(images), "model.name": watching}
    before = random.getstate(), torch.get_rng_state()
    first = run(settings, {"data.test": Shaken(images[:30])})
    trained = torch.cat(watching.seen[1:])  # after the trial's batch
    assert len({row.numpy().tobytes() for row in trained}) == 3 * 120
    assert (random.getstate(), True) == (before[0], torch.get_rng_state().equal(before[1]))
    assert first["accuracy"] > 0.9
    assert (
        run(settings, {"data.test": Shaken(images[:30])})["model_sha256"] == first["model_sha256"]
    )


def test_each_kind_of_data_set_gives_the_same_model(run, images):
    def transform(batch):
        return {"pixel_values": [images[n] for n in batch["number"]], "label": batch["label"]}

    plain = datasets.Dataset.from_dict({"number": range(120), "label": LABELS})
    kinds = {"image": datasets.Array3D((5, 4, 4), "float32"), "label": datasets.Value("int64")}
    arrays = datasets.Dataset.from_dict(
        {"image": images, "label": LABELS}, datasets.Features(kinds)
    )
    tensors = TensorDataset(torch.from_numpy(images), torch.from_numpy(LABELS))
    sources = (images, LABELS), tensors, plain.with_transform(transform), arrays
    assert len({run(QUICK, {"data.path": each})["model_sha256"] for each in sources}) == 1


def test_datasets_of_pillow_images_and_of_vectors_are_audited_by_site(audit, blobs):
    class Pictures(Dataset):
        def __len__(self):
            return 30

        def __getitem__(self, n):
            return Image.new("RGB", (80 + n % 2, 70), (200 * (n % 2), n, 0)), n % 2

    result = audit({"north": Pictures(), "south": Pictures()}, "model.name=mlp", "model.hidden=8")
    assert [site["name"] for site in result["sites"]] == ["north", "south"]
    assert fedsift.load(result["out"]).predict(Pictures())["predicted"].tolist() == [0, 1] * 15
    rows = torch.tensor(blobs(LABELS).to_numpy()[:, :6])
    assert audit(TensorDataset(rows, torch.from_numpy(LABELS)))["accuracy"] > 0.9
    with pytest.raises(InputError, match="a DataLoader's own"):
        audit(DataLoader(Pictures()))


@pytest.mark.parametrize("kind", [np.asarray, sparse.csr_matrix, torch.tensor])
def test_a_candidate_matrix_is_scored_on_test_labels(run, blobs, kind):
    rows = blobs(LABELS).to_numpy()[:, :6]
    sets = np.eye(3)[LABELS] + np.eye(3)[(LABELS + 1) % 3] * (np.arange(120) % 2)[:, None]
    data = {"data.path": rows[:90], "data.label": kind(sets[:90])}
    result = run(QUICK, data, {"data.test": (rows[90:], LABELS[90:].tolist())})
    assert {site["trainer"] for site in result["sites"]} == {"dpcls"}
    assert result["accuracy"] > 0.9


def test_a_graph_from_python_is_its_file(run, planted, graph):
    arrays, settings = planted(), graph | {"trainer.name": "pta", "rounds": 3}
    ends = arrays["edges"].T
    adjacency = sparse.coo_matrix((np.ones(ends.shape[1]), ends), (300, 300)).tocsr().sign()
    as_tensor = torch.tensor(adjacency.toarray()).to_sparse()
    data = {"data.path": sparse.csr_array(arrays["features"]), "data.label": arrays["labels"]}
    found = {
        run(settings, data, {"data.edges": e})["model_sha256"] for e in (adjacency, ends, as_tensor)
    }
    assert found == {run(settings)["model_sha256"]}
    table = pd.DataFrame(arrays["features"][:, :9]).assign(label=arrays["labels"])
    result = run(settings, {"data.path": table, "data.label": "label", "data.edges": adjacency})
    assert any("edges cross sites" in note for note in result["notes"])
    with pytest.raises(InputError, match="300 nodes"):
        run(settings, data, {"data.edges": adjacency[:9, :9]})


def test_lists_of_rows_are_the_sites(tmp_path, blobs):
    data = {"data.path": blobs(LABELS), "data.label": "label", "data.test-fraction": 0}
    parts = {"odd": np.arange(1, 120, 2), "even": range(0, 100, 2)}
    (tmp_path / "parts.json").write_text(json.dumps([[*map(int, p)] for p in parts.values()]))
    named = simulated(data | {"sites.partition": parts})
    assert {name: site.rows.tolist() for name, site in named.sites.items()} == {
        name: list(rows) for name, rows in parts.items()
    }
    assert any(note.startswith("10 training rows are at no site") for note in named.notes)
    filed = simulated(data | {"sites.partition": str(tmp_path / "parts.json")})
    assert filed.sites["site-1"].rows.tolist() == list(parts["even"])
    held_out = simulated({"sites.partition": [range(900), range(900, 1797)]}).sites
    assert held_out["site-0"].rows.max() < 900 <= held_out["site-1"].rows.min()
    bad = {"in parts 0 and 1": [[1, 2], [2]], "go from 0 to 119": [[120]], "whole": [[0.5]]}
    for message, partition in bad.items():
        with pytest.raises(InputError, match=message):
            simulated(data | {"sites.partition": partition})


def test_a_partitioner_of_flwr_datasets_shares_the_rows(blobs):
    partitioners = pytest.importorskip("flwr_datasets.partitioner")
    two_each = partitioners.PathologicalPartitioner(5, "label", 2, "deterministic")
    for _ in range(2):  # it is left unused
        stats = simulated({"sites.partition": two_each, "noise.kind": "none"}).stats
    assert [np.flatnonzero(site.counts).tolist() for site in stats.values()] == [
        [n, n + 1] for n in range(5)
    ]
    data = {
        "data.path": blobs(LABELS).assign(writer=["p"] * 100 + ["q"] * 20),
        "data.label": "label",
    }
    by_writer = {"sites.partition": partitioners.NaturalIdPartitioner("writer")}
    assert simulated(data | by_writer).sites["site-1"].rows.min() >= 100


def test_a_module_can_name_the_data_also_for_flowers_nodes(run, flower_apps, tmp_path, monkeypatch):
    source = "import numpy as np\ny = np.arange(60) % 2\n"
    source += "X = np.random.default_rng(0).random((60, 2, 4, 4))\n"
    source += (
        "train = lambda: (X[:40], y[:40])\ntest = X[40:], y[40:]\nparts = [range(9), range(9, 40)]"
    )
    (tmp_path / "my_rows.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    words = "data.path=my_rows:train", "data.test=my_rows:test", "sites.partition=my_rows:parts"
    result = run(QUICK, *words)
    assert [site["rows"] for site in result["sites"]] == [9, 31]
    assert flower_apps().run(QUICK, *words)["model_sha256"] == result["model_sha256"]


def test_the_data_seed_fixes_rows_and_noise_while_training_varies(run):
    first, second = (
        simulated({"data.seed": 7, "seed": seed, "data.limit": 300}) for seed in (0, 1)
    )
    alone = simulated({"seed": 7, "data.limit": 300})
    for name, site in alone.sites.items():
        for other in (first, second):
            assert np.array_equal(other.sites[name].rows, site.rows)
            assert np.array_equal(other.sites[name].evidence, site.evidence)
    assert len({run(QUICK, "data.seed=7", seed=seed)["model_sha256"] for seed in (0, 1)}) == 2


def test_a_long_tail_thins_only_the_training_rows():
    whole, thinned = (simulated({"noise.kind": "none", "data.long-tail": r}) for r in (1, 10))
    counts = np.sum([site.counts for site in thinned.stats.values()], 0)
    assert counts.tolist() == (counts[0] / 10 ** (np.arange(10) / 9)).round().tolist()
    assert np.array_equal(thinned.scorer.labels, whole.scorer.labels)


@pytest.mark.parametrize(
    "settings",
    ["strategy.name=fedcova", "strategy.name=sift audit.all-rows=true noise.kind=instance"],
)
def test_images_that_are_read_when_needed_give_the_same_run(run, stripes, monkeypatch, settings):
    def outcome():
        result = run(f"data.path={stripes}", "rounds=3", *settings.split())
        start = json.loads(open(f"{result['out']}/start.json").read())  # noqa: PTH123, SIM115
        suspicions = fedsift.load(result["out"]).audits()["suspicion"].tolist()
        return result["notes"], (result["model_sha256"], start["digests"], suspicions)

    _, held = outcome()
    monkeypatch.setattr(lazy_rows, "HELD_BYTES", 0)
    notes, lazy = outcome()
    assert any("read when it is needed" in note for note in notes)
    assert lazy == held


def test_the_image_size_can_be_set(stripes):
    settings = {"data.path": str(stripes), "data.image-size": 11}
    assert simulated(settings).spec.architecture.shape == (3, 11, 11)
