"""Krum and Multi-Krum (Blanchard et al., NeurIPS 2017), by Flower's own selection.

A site's score is the sum of squared distances to its n − f − 2 nearest sites. The lowest m count.
"""

from typing import Any

from flwr.app import MetricRecord
from flwr.serverapp.strategy import MultiKrum

from fedsift.core.tensors import Tensors
from fedsift.strategies.aggregator import Aggregator, Changes, weighted_mean
from fedsift.strategies.from_flower import aggregate


class Krum(Aggregator):
    """Keep the one site's network that lies closest to its neighbours."""

    def combined(self, round: int, changes: Changes, rows: dict[str, int]) -> Tensors:
        settings, kept = self.config.strategy, set[int]()

        def note_selected(replies: list[Any], key: str) -> MetricRecord:
            kept.update(reply["metrics"]["place"] for reply in replies)
            return MetricRecord()

        krum = MultiKrum(
            num_malicious_nodes=int(settings.faulty * len(changes)),
            num_nodes_to_select=settings.selected,
            train_metrics_aggr_fn=note_selected,
        )
        # BatchNorm's statistics would swamp the distances.
        aggregate(krum, round, ({n: each[n] for n in self.trained} for each in changes.values()))
        return weighted_mean(changes, {s: rows[s] for n, s in enumerate(changes) if n in kept})
