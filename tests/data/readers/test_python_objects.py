"""Data as researchers hold it in Python: arrays, tensors, data sets and graphs."""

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

pytestmark = pytest.mark.slow

QUICK = {"strategy.name": "fedavg", "rounds": 3, "audit.judge": "model", "sites.count": 2}
LABELS = np.arange(120) % 3
NAMES = ["cat", "dog", "eel"]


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


def test_a_dataset_dict_keeps_its_splits_and_its_names(audit, blobs):
    from datasets import ClassLabel, Dataset, DatasetDict

    def split(labels):
        return Dataset.from_pandas(blobs(labels)).cast_column("label", ClassLabel(names=NAMES))

    sizes = {"train": [0, 1, 2] * 40, "validation": [0, 1, 2] * 5, "test": [-1] * 6}
    result = audit(DatasetDict({name: split(own) for name, own in sizes.items()}), label="label")
    assert result["classes"] == NAMES
    assert (sum(site["rows"] for site in result["sites"]), np.sum(result["confusion"])) == (120, 15)
    assert "These splits were not used: test." in result["notes"]
