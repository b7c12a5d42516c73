"""The training step that a network of the user's own takes before a run."""

import pytest
import torch
from torch import nn
from torch.nn.functional import dropout

from fedsift import InputError
from fedsift.config import user_code
from fedsift.config.parse import parse
from fedsift.models.networks.architecture import Architecture
from fedsift.models.networks.network import Network
from fedsift.models.networks.roles import Role
from fedsift.models.training.trial import run_trial


class Net(nn.Module):
    """Its forward pass is ``step(self, rows)``."""

    def __init__(self, step, **parts):
        super().__init__()
        self.step, self.last = step, nn.Linear(4, 3)
        for name, part in parts.items():
            if isinstance(part, nn.Module):
                self.add_module(name, part)
            else:
                self.register_buffer(name, part)

    def forward(self, rows):
        return self.step(self, rows)


def trial(network):
    """Return the architecture that the trial finds, and its notes."""
    name, notes = user_code.register(lambda shape, outputs: network, {}), []
    return run_trial(Architecture(name, (4,), 8, 8, "linear", 3), parse({}), notes), notes


def plain(net, rows):
    return net.last(rows)


def normalised(net, rows):
    return net.last(net.norm(rows))


@pytest.mark.parametrize(
    ("network", "slip"),
    [
        (Net(lambda net, rows: net.last(dropout(rows))), "random outputs in eval mode"),
        (Net(lambda net, rows: net.last(rows).softmax(1)), "softmax"),
        (Net(lambda net, rows: net.last(rows - rows.mean(0))), "mixes the rows"),
        (Net(lambda net, rows: net.last(net.rnn(rows)[0]), rnn=nn.GRU(4, 4)), "mixes the rows"),
        (Net(plain, spare=nn.Linear(2, 2)), "no gradient in its trial: spare.weight"),
        (Net(normalised, norm=nn.BatchNorm1d(4).requires_grad_(False)), "call .eval()"),
    ],
)
def test_a_slip_gets_its_own_note(network, slip):
    (note,) = trial(network)[1]
    assert slip in note


@pytest.mark.filterwarnings("ignore:.*(weight_norm|jit.script)")
@pytest.mark.parametrize(
    "make",
    [
        lambda: Net(normalised, norm=nn.Sequential(nn.BatchNorm1d(4), nn.Dropout())),
        lambda: Net(normalised, norm=nn.utils.weight_norm(nn.Linear(4, 4))),
        lambda: Net(normalised, norm=nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))),
        lambda: Net(lambda net, rows: net.last(rows).log_softmax(1)),
        lambda: torch.jit.script(nn.Linear(4, 3)),
        lambda: Net(lambda net, rows: (net.last(rows), rows) if net.training else net.last(rows)),
        lambda: Net(lambda net, rows: net.last(rows.double()).squeeze()).double(),
    ],
)
def test_a_sound_network_gets_no_note(make):
    assert trial(make())[1] == []


def overwrites_what_the_gradient_needs(net, rows):
    return net.last(rows).sigmoid().mul_(2)


def grows(net, rows):
    if net.training:
        net.seen = torch.cat([net.seen, rows])
    return net.last(rows)


@pytest.mark.parametrize(
    ("network", "cause"),
    [
        (Net(overwrites_what_the_gradient_needs), "(?s)in a training step.*inplace operation"),
        (Net(lambda net, rows: net.last(rows).detach()), "no gradient reaches"),
        (Net(lambda net, rows: rows if net.training else net.last(rows)), r"gives \[6, 4\]"),
        (Net(grows, seen=torch.zeros(0, 4)), "(?s)saved and loaded.*size mismatch"),
    ],
)
def test_a_network_that_cannot_train_is_refused_with_the_cause(network, cause):
    with pytest.raises(InputError, match=cause):
        trial(network)


def test_roles_follow_from_what_training_writes_to():
    def step(net, rows):
        if net.training:
            net.count += 1
            net.floor.clamp_(min=0)  # which changes nothing yet
            net.teacher.weight.data.lerp_(net.last.weight, 0.1)
            if net.count % 20 == 0:
                net.mean = rows.mean(0)
        return net.last(rows)

    buffers = {name: torch.zeros(4) for name in ("floor", "mean", "constant")}
    teacher = nn.Linear(4, 3).requires_grad_(False)
    found, _ = trial(Net(step, teacher=teacher, count=torch.tensor(0), **buffers))
    roles = {n.removeprefix("backbone."): role for n, role in Network(found).layout.roles.items()}
    assert roles == {
        **dict.fromkeys(["last.weight", "last.bias"], Role.TRAINED),
        **dict.fromkeys(["count", "floor", "mean", "teacher.weight"], Role.STATISTIC),
        "teacher.bias": Role.FROZEN,
        "constant": Role.CONSTANT,
    }


def test_a_layer_that_sets_itself_by_its_first_rows_waits_for_real_ones():
    def step(net, rows):
        if not net.is_set:
            net.scale.copy_(rows.std(0))
            net.is_set.fill_(True)
        return net.last(rows / net.scale)

    found, _ = trial(Net(step, scale=torch.ones(4), is_set=torch.tensor(False)))
    assert not found.fixed
    assert not Network(found).backbone.is_set


def test_parameters_that_share_their_memory_still_do():
    network = Net(plain, decoder=nn.Linear(3, 4))
    network.decoder.weight = nn.Parameter(network.last.weight.T)
    built = Network(trial(network)[0]).backbone
    built.last.weight.detach().fill_(7)
    assert built.decoder.weight.unique().tolist() == [7]
    assert 7 not in network.last.weight
