"""Krum and Multi-Krum (Blanchard et al., NeurIPS 2017), by Flower's own selection.

Of n sites, f may be faulty. A site's score is the sum of its squared distances to the n − f − 2
nearest sites. The m sites with the lowest scores are averaged.
"""

from typing import Any

from flwr.app import MetricRecord
from flwr.serverapp.strategy import MultiKrum
from typing_extensions import override

from fedsift.core.tensors import Tensors
from fedsift.strategies.aggregator import Aggregator, weighted_mean
from fedsift.strategies.from_flower import aggregate_with_flower


class Krum(Aggregator):
    """Keep the one site's network that lies closest to its neighbours."""

    @override
    def combined(self, round: int, changes: dict[str, Tensors], rows: dict[str, int]) -> Tensors:
        selected = self._select(round, changes)
        return weighted_mean(changes, {site: rows[site] for site in selected})

    def _select(self, round: int, changes: dict[str, Tensors]) -> list[str]:
        """Return the names of the sites that Flower selects, in the order of ``changes``."""
        settings = self.config.strategy
        selected_indices: set[int] = set()

        # Flower returns only the mean, but it passes the selected replies to this function.
        def record_selected(replies: list[Any], key: str) -> MetricRecord:
            selected_indices.update(reply["metrics"]["place"] for reply in replies)
            return MetricRecord()

        krum = MultiKrum(
            num_malicious_nodes=int(settings.faulty * len(changes)),
            num_nodes_to_select=settings.selected,
            train_metrics_aggr_fn=record_selected,
        )
        # BatchNorm's statistics would swamp the distances.
        trained = [{name: change[name] for name in self.trained} for change in changes.values()]
        aggregate_with_flower(krum, round, trained)
        return [site for index, site in enumerate(changes) if index in selected_indices]
