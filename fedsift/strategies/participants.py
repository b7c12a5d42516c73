"""Which sites train in a round, and what metrics.jsonl says of them."""

from collections.abc import Mapping, Sequence
from typing import Any

from fedsift.config.registry import TRAINERS
from fedsift.config.schema import Config
from fedsift.core.federation import Federation, Summed
from fedsift.core.seeds import generator
from fedsift.core.stats import SiteStats
from fedsift.core.strategy import Metrics


def able_sites(federation: Federation) -> list[str]:
    return able_among(federation.sites)


def able_among(sites: Mapping[str, SiteStats]) -> list[str]:
    """Return the sites that have something to learn from."""
    return sorted(n for n, s in sites.items() if s.labelled or not TRAINERS[s.trainer].needs_labels)


def sample(config: Config, sites: Sequence[Any], round: int) -> list[Any]:
    """Draw ``sites.fraction`` of them, in their order."""
    count = max(1, int(config.sites.fraction * len(sites) + 0.5))
    order = generator(config.seed, "participants", round=round).permutation(len(sites))
    return [sites[place] for place in sorted(order[:count].tolist())]


def training_metrics(summed: Summed[Any] | None) -> Metrics:
    """Return how many sites and rows trained, and their mean loss, from a sum of `Trained`."""
    if not summed:
        return {"sites": 0, "rows": 0}
    rows = summed.total.rows
    loss = {"loss": summed.total.loss / rows} if rows else {}
    return {"sites": len(summed.sites), "rows": rows, **loss}
