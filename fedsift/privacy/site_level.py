"""Differential privacy for whole sites (McMahan et al., ICLR 2018). The server is trusted.

A site sends only array fields that are marked `Clipped`, and no values. The server adds noise to
their sums before a strategy sees them. Nothing outside the server sees a noisy sum before it is in
a checkpoint, so a round that is repeated after a crash costs nothing.
"""

import math
from collections.abc import Callable
from typing import Any

from typing_extensions import override

from fedsift.core.federation import Summed
from fedsift.core.result_fields import Clipped
from fedsift.core.task import Q, R, Task, tensors_of_field
from fedsift.core.tensors import Tensors
from fedsift.privacy import gaussian
from fedsift.privacy.mechanism import Account, Mechanism, marks_of


class SiteLevel(Mechanism):
    """Sites clip, and the server adds the noise. The budget pays for one sum in each round."""

    unit = "site"
    substitute = "zeros"

    @override
    def check(self, task: Task[Any, Any]) -> None:
        bounds_of(task)

    @override
    def site_step(self, task: Task[Any, Any], min_answers: int) -> Callable[[Tensors], Tensors]:
        bounds = bounds_of(task)

        def clip(arrays: Tensors) -> Tensors:
            tensors = {name: tensor.float() for name, tensor in arrays.items()}  # as they are sent
            for field, bound in bounds.items():
                length = self._max_length(bound)
                tensors.update(
                    gaussian.clipped(tensors_of_field(field, tensors), length, bound.fill)
                )
            return tensors

        return clip

    @override
    def reserve(self, task: Task[Any, Any], account: Account) -> bool:
        """Book nothing yet, as a sum that fails is never released."""
        return account.releases < self.rounds

    @override
    def release(
        self, task: Task[Q, R], summed: Summed[R], min_answers: int, account: Account
    ) -> Summed[R]:
        account.releases += 1
        multiplier = self.noise_multiplier(account)
        exact = task.tensors(summed.total)
        noisy: Tensors = {}
        deviations = {}
        for field, bound in bounds_of(task).items():
            deviations[field] = multiplier * self._max_length(bound) / math.sqrt(bound.budget)
            for name, tensor in tensors_of_field(field, exact).items():
                noisy[name] = tensor + deviations[field] * gaussian.secret_noise(tensor)
        return Summed(task.join(noisy, {}), summed.sites, deviations)

    @override
    def cost_so_far(self, account: Account) -> float:
        return account.releases / self.noise_multiplier(account) ** 2

    @override
    def noise_multiplier(self, account: Account) -> float:
        """Return that of each single release."""
        return math.sqrt(self.rounds / self.total_cost)

    def _max_length(self, bound: Clipped) -> float:
        """Return a field's sensitivity. Sites clip to it, and the server scales its noise by it."""
        return bound.length or self.settings.clip


def bounds_of(task: Task[Any, Any]) -> dict[str, Clipped]:
    """Return the bound on each field of a task's result, or raise `Refusal` if one has none."""
    return marks_of(task, Clipped)
