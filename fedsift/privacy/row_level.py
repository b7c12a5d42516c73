"""Differential privacy for single rows. The server is not trusted.

A site sends only array fields that are marked `PerRow`, and no values. It adds its share of the
Gaussian noise before the masks. For a sum that needs t sites, each adds 1 / (t − 1) of the
variance. The total then has all the noise even for a site that subtracts its own share.
"""

import math
from collections.abc import Callable
from typing import Any

from typing_extensions import override

from fedsift.core.errors import Refusal
from fedsift.core.federation import Summed
from fedsift.core.result_fields import PerRow
from fedsift.core.task import Q, R, Task
from fedsift.core.tensors import Tensors
from fedsift.privacy import gaussian
from fedsift.privacy.mechanism import MAX_SHARE, Account, Mechanism, marks_of


class RowLevel(Mechanism):
    """Sites add the noise. Each field of a sum spends the share of the budget that it declares."""

    unit = "row"
    substitute = "noise"

    @override
    def check(self, task: Task[Any, Any]) -> None:
        budgets_of(task)

    @override
    def site_step(self, task: Task[Any, Any], min_answers: int) -> Callable[[Tensors], Tensors]:
        min_sites = self.settings.least_sites
        if min_answers < min_sites:
            raise Refusal(f"it adds noise only for sums of {min_sites} sites or more.")
        deviations = self._site_deviations(task, min_answers)

        def add_noise(arrays: Tensors) -> Tensors:
            noisy = {}
            for field, tensor in arrays.items():
                finite = tensor.double().nan_to_num(0, 0, 0)
                noisy[field] = finite + deviations[field] * gaussian.secret_noise(tensor)
            return noisy

        return add_noise

    @override
    def reserve(self, task: Task[Any, Any], account: Account) -> bool:
        """Book the sum at once, as sites spend by answering. Deployed ones also keep accounts."""
        share = sum(budgets_of(task).values())
        if account.spent + share > MAX_SHARE:
            return False
        account.spent += share
        return True

    @override
    def release(
        self, task: Task[Q, R], summed: Summed[R], min_answers: int, account: Account
    ) -> Summed[R]:
        deviations = {
            field: at_one_site * math.sqrt(len(summed.sites))
            for field, at_one_site in self._site_deviations(task, min_answers).items()
        }
        return Summed(summed.total, summed.sites, deviations)

    @override
    def cost_so_far(self, account: Account) -> float:
        return self.total_cost * account.spent

    @override
    def noise_multiplier(self, account: Account) -> float:
        """Return that of all the sums so far, taken as one release."""
        return float(self.cost_so_far(account) ** -0.5)

    def _site_deviations(self, task: Task[Any, Any], min_answers: int) -> dict[str, float]:
        """Return the standard deviation of the noise that one site adds to each field."""
        return {
            field: (self.total_cost * share * (min_answers - 1)) ** -0.5
            for field, share in budgets_of(task).items()
        }


def budgets_of(task: Task[Any, Any]) -> dict[str, float]:
    """Return each field's share of the run's budget, or raise `Refusal` if one has none."""
    return {field: mark.budget for field, mark in marks_of(task, PerRow).items()}
