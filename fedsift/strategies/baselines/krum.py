"""Krum and Multi-Krum (Blanchard et al., NeurIPS 2017), by Flower's own selection."""

from typing import cast

from flwr.serverapp.strategy.multikrum import select_multikrum

from fedsift.config.strategies import KrumSettings
from fedsift.models.network import State
from fedsift.strategies.aggregator import Aggregator, weighted_mean
from fedsift.strategies.baselines.flower import as_content


class Krum(Aggregator):
    """Keep the one site's network that lies closest to its neighbours."""

    def combined(self, round: int, changes: dict[str, State], rows: dict[str, int]) -> State:
        settings = cast(KrumSettings, self.config.strategy)
        contents = {site: as_content(self.parameters_in(c)) for site, c in changes.items()}
        faulty = int(settings.faulty * len(changes))
        kept = set(map(id, select_multikrum(list(contents.values()), faulty, settings.selected)))
        return weighted_mean(changes, {s: rows[s] for s, c in contents.items() if id(c) in kept})
