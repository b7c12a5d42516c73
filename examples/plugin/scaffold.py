"""SCAFFOLD (Karimireddy et al., ICML 2020, option II): control variates against drift."""

from dataclasses import dataclass, replace
from typing import Annotated

from fedsift import plugin


@dataclass(frozen=True, kw_only=True)
class Request(plugin.ModelRequest):
    c: plugin.Tensors  # the server's control variate


@dataclass(frozen=True, kw_only=True)
class Update(plugin.Update):
    shift: Annotated[plugin.Tensors, plugin.Like("c")]  # the change of c_i


@plugin.task
def train(context: plugin.TaskContext, request: Request) -> Update:
    own, steps = {n: context.site.state.get(n, 0 * c) for n, c in request.c.items()}, []  # c_i

    def loss(network, batch):  # whose gradient is g − c_i + c
        steps.append(context.learning_rate / (1 - context.config.trainer.momentum))
        pull = sum((w * (request.c[n] - own[n]).to(w)).sum() for n, w in network.named_parameters())
        return context.trainer.loss(network, batch) + pull - pull.detach()

    update = plugin.local_update(context, request, loss)
    shift = {n: -update.change[n] / update.rows / sum(steps) - c for n, c in request.c.items()}
    context.site.store({name: own[name] + shift[name] for name in own})
    return Update(**vars(update), shift=shift)


@dataclass(frozen=True, kw_only=True)
class State(plugin.FedAvgState):
    c: plugin.Tensors | None = None


class Scaffold(plugin.FedAvg):
    tasks, state_type = (train,), State

    def request(self, state):
        c = state.c or {name: 0 * weight for name, weight in state.weights.items()}
        return Request(**vars(super().request(state)), c=c)

    def aggregate(self, state, number, update):
        shift, sites = update.total.shift, len(self.federation.sites)
        c = {n: old + shift[n].float() / sites for n, old in self.request(state).c.items()}
        return replace(super().aggregate(state, number, update), c=c)
