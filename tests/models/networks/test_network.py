"""The built-in networks: their shapes, initial weights and pretrained backbones."""

import pytest
import torch
from safetensors.torch import save_file
from scipy import sparse

from fedsift import InputError
from fedsift.models.device import one_thread, repeatable
from fedsift.models.networks.architecture import Architecture
from fedsift.models.networks.heads import Fourier, scale_rows
from fedsift.models.networks.network import Network, infer
from fedsift.models.networks.pretrained import load_pretrained
from fedsift.models.networks.sparse_matrix import SparseMatrix


def network(name, shape, head="linear", seed=0, **more):
    return Network(
        Architecture(name=name, shape=shape, hidden=8, dim=4, head=head, classes=3, **more), seed
    )


@pytest.mark.parametrize("name", ["mlp", "resnet6", "cnn", "resnet18"])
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


def test_weights_do_not_depend_on_the_number_of_threads():
    architecture = Architecture(
        name="fourier", shape=(64,), hidden=64, dim=2, head="linear", classes=2
    )
    with repeatable():
        alone = Network(architecture).state_dict()
    torch.testing.assert_close(Network(architecture).state_dict(), alone, atol=0, rtol=0)


def test_fourier_features_approach_the_rbf_kernel():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        rows, head = torch.randn(30, 7), Fourier(7, 8192, 2)
    head.sigma.fill_(3)
    features = head.features(rows)
    kernel = (-(torch.cdist(rows, rows) ** 2) / 18).exp()
    torch.testing.assert_close(features @ features.T, kernel, atol=0.04, rtol=0)


@pytest.mark.parametrize("scaling", ["none", "sum", "length"])
def test_sparse_rows_give_the_outputs_and_gradients_of_dense_ones(scaling):
    rows = torch.tensor(sparse.random(20, 30, 0.05, random_state=0).toarray()).float()
    shallow = network("shallow", (30,), scaling=scaling)
    outputs = shallow(rows), shallow(SparseMatrix.of(scale_rows(rows, scaling).numpy(), "cpu"))
    torch.testing.assert_close(*outputs)
    weight = shallow.head.first.weight
    torch.testing.assert_close(*(torch.autograd.grad(o.square().sum(), weight) for o in outputs))


def test_a_pretrained_backbone_computes_what_torchvision_does(tmp_path):
    from torchvision.models import resnet18
    from torchvision.transforms.functional import normalize

    source, path = resnet18().eval(), str(tmp_path / "weights.safetensors")
    save_file(source.state_dict(), path)
    ours = network("resnet18", (1, 64, 64), pretrained=True).eval()
    load_pretrained(ours.backbone, path, ours.architecture)

    grey = torch.arange(4096).view(1, 1, 64, 64).to(torch.uint8)
    source.fc = torch.nn.Identity()
    colour = normalize(
        grey.expand(1, 3, 64, 64) / 255, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
    )
    torch.testing.assert_close(ours.maps(grey).mean((2, 3)), source(colour), atol=1e-4, rtol=1e-4)

    save_file({"conv1.weight": torch.zeros(1)}, other := str(tmp_path / "other.safetensors"))
    with pytest.raises(InputError, match="not a resnet18"):
        load_pretrained(ours.backbone, other, ours.architecture)


def test_threads_change_no_bit_of_the_outputs():
    network = Network(Architecture("cnn", (3, 16, 16), 32, 4, "linear", 3))
    rows = torch.rand(2500, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    before = torch.get_num_threads()
    together = infer(network, rows, threads=3)
    assert (torch.get_num_threads(), together.requires_grad) == (before, False)
    with one_thread():
        assert together.equal(infer(network, rows))


def test_resnet_starts_from_pytorchs_default_weights():
    """They are uniform up to 1 / √fan-in, where torchvision's are normal and larger."""
    layers = network("resnet18", (3, 32, 32)).modules()
    weights = [layer.weight.detach() for layer in layers if isinstance(layer, torch.nn.Conv2d)]
    assert len(weights) == 20
    for weight in weights:
        assert float(weight.abs().max()) == pytest.approx(weight[0].numel() ** -0.5, rel=0.01)


def test_a_resnet_without_a_hidden_layer_classifies_its_mean_maps(run):
    plain = Network(Architecture("resnet18", (3, 8, 8), 0, 4, "linear", 3)).eval()
    images = torch.rand(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    assert plain.last_layer.weight.shape == (3, 512)
    torch.testing.assert_close(plain.last_layer(plain.features(images)), plain(images))
    with pytest.raises(InputError, match=r"model\.hidden=0 needs model\.name=resnet6"):
        run("model.hidden=0")
