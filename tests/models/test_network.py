import numpy as np
import pytest
import torch

from fedsift.config.parse import parse
from fedsift.messages.records import Request
from fedsift.models.network import Architecture, Network, infer, state_of
from fedsift.registry import TRAINERS


def network(name, shape, head="linear", seed=0):
    return Network(
        Architecture(name=name, shape=shape, hidden=8, dim=4, head=head, classes=3), seed
    )


@pytest.mark.parametrize("name", ["mlp", "cnn", "resnet18"])
@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 8, 8), (3, 33, 20), (3, 100, 9)])
def test_every_network_takes_every_image_size(name, shape):
    images = torch.full((2, *shape), 200, dtype=torch.uint8)
    assert infer(network(name, shape), images).shape == (2, 3)
    features = infer(network(name, shape, "covariance"), images)
    torch.testing.assert_close(features.norm(dim=1), torch.ones(2))


def test_weights_depend_on_the_seed_and_leave_the_global_generator_alone():
    before = torch.get_rng_state()
    first, again, other = (network("mlp", (5,), seed=s).head[0].weight for s in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize(("rows", "batch"), [(65, 64), (1, 64), (3, 2)])
@pytest.mark.parametrize("trainer", ["ce", "cova"])
def test_awkward_row_counts_train_under_batch_norm(trainer, rows, batch):
    settings = {"trainer.batch-size": batch, "trainer.augment": "crop-flip", "device": "cpu"}
    config = parse(settings | {"trainer.name": trainer})
    request = Request("train", 1, {"anchors": torch.zeros(3, 4, 4)}, {"tolerance": 0.5})
    cnn = network("cnn", (1, 8, 8), TRAINERS[trainer].head)
    before, rng = state_of(cnn), np.random.default_rng(0)
    images = torch.from_numpy(rng.integers(256, size=(rows, 1, 8, 8), dtype=np.uint8))

    figures = TRAINERS[trainer](config, request).fit(
        cnn, images, torch.eye(3)[torch.arange(rows) % 3], rng
    )

    assert figures["rows"] == rows
    assert all(tensor.isfinite().all() for tensor in cnn.state_dict().values())
    assert not torch.equal(before["head.3.weight"], cnn.head[3].weight)


def test_cross_entropy_takes_a_candidate_sets_total_probability():
    trainer = TRAINERS["ce"](parse({"trainer.name": "ce"}), Request("train", 1))
    logits = torch.tensor([[0.5, 0.3, 0.2]] * 2).log()
    loss = trainer.loss(torch.nn.Identity(), logits, torch.tensor([[0, 0, 1], [0.5, 0.5, 0]]))
    assert float(loss) == pytest.approx(-(np.log(0.2) + np.log(0.8)) / 2)
