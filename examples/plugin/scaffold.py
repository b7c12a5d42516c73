"""SCAFFOLD (Karimireddy et al., ICML 2020, option II): control variates against drift.

The server keeps a control variate c, and each site i keeps its own, c_i. In a round:

1. A site takes K steps of size η from the model x to y, along the corrected gradient g − c_i + c.
2. It changes c_i by Δc_i = (x − y) / (K η) − c, and sends that change with y − x.
3. The server averages the models as FedAvg does, and adds Σ Δc_i / N to c, for N sites in all.
"""

from dataclasses import dataclass, replace
from typing import Annotated

from fedsift import plugin


@dataclass(frozen=True, kw_only=True)
class ScaffoldRequest(plugin.ModelRequest):
    """The model, and the server's control variate."""

    c: plugin.Tensors


@dataclass(frozen=True, kw_only=True)
class ScaffoldUpdate(plugin.Update):
    """FedAvg's update, and the change of the site's control variate."""

    shift: Annotated[plugin.Tensors, plugin.Like("c")]


@plugin.task
def train(context: plugin.TaskContext, request: ScaffoldRequest) -> ScaffoldUpdate:
    """Take steps 1 and 2 at a site."""
    c = request.c
    c_i = {name: context.site.state.get(name, 0 * c[name]) for name in c}  # zero at first
    step_sizes = []

    def corrected_loss(network, batch):
        # Momentum lengthens each step by a factor of 1 / (1 − momentum).
        step_sizes.append(context.learning_rate / (1 - context.config.trainer.momentum))
        correction = 0
        for name, weight in network.named_parameters():
            correction = correction + (weight * (c[name] - c_i[name]).to(weight)).sum()
        # This adds c − c_i to the gradient, and nothing to the loss that is reported.
        return context.trainer.loss(network, batch) + correction - correction.detach()

    update = plugin.local_update(context, request, corrected_loss)

    shift = {}
    for name in c:
        change = update.change[name] / update.rows  # y − x; an update is weighted by its rows
        shift[name] = -change / sum(step_sizes) - c[name]
    context.site.store({name: c_i[name] + shift[name] for name in c})
    return ScaffoldUpdate(**vars(update), shift=shift)


@dataclass(frozen=True, kw_only=True)
class ScaffoldState(plugin.FedAvgState):
    """FedAvg's state, and the server's control variate, which is None before the first round."""

    c: plugin.Tensors | None = None

    def control_variate(self):
        """Return c, which starts at zero."""
        return self.c or {name: 0 * weight for name, weight in self.weights.items()}


class Scaffold(plugin.FedAvg):
    """FedAvg with control variates against the sites' drift."""

    tasks = (train,)
    state_type = ScaffoldState

    def request(self, state):
        """Send c with the model."""
        return ScaffoldRequest(**vars(super().request(state)), c=state.control_variate())

    def aggregate(self, state, number, update):
        """Take step 3, given the sum of the sites' updates."""
        site_count = len(self.federation.sites)
        c = {}
        for name, previous in state.control_variate().items():
            c[name] = previous + update.total.shift[name].float() / site_count
        return replace(super().aggregate(state, number, update), c=c)
