"""Choose the sites that train in a round, and report on them in metrics.jsonl."""

from collections.abc import Mapping, Sequence
from typing import Any

from fedsift.config.registry import TRAINERS
from fedsift.config.schema import Config
from fedsift.core.federation import Federation, Summed
from fedsift.core.seeds import generator
from fedsift.core.stats import SiteStats
from fedsift.core.strategy import Metrics


def able_sites(federation: Federation) -> list[str]:
    """Return the sorted names of the federation's sites that are able to train."""
    return able_among(federation.sites)


def able_among(sites: Mapping[str, SiteStats]) -> list[str]:
    """Return the sorted names of the sites that have labels, or a trainer that needs none."""
    return sorted(
        name
        for name, site in sites.items()
        if site.labelled or not TRAINERS[site.trainer].needs_labels
    )


def sample_sites(config: Config, sites: Sequence[Any], round: int) -> list[Any]:
    """Draw the share ``sites.fraction`` of the sites, at least one. They keep their order."""
    count = max(1, int(config.sites.fraction * len(sites) + 0.5))
    shuffled = generator(config.seed, "participants", round=round).permutation(len(sites))
    return [sites[index] for index in sorted(shuffled[:count].tolist())]


def training_metrics(summed: Summed[Any] | None) -> Metrics:
    """Return how many sites and rows trained, and their mean loss, from a sum of `Trained`."""
    if not summed:
        return {"sites": 0, "rows": 0}
    rows = summed.total.rows
    metrics = {"sites": len(summed.sites), "rows": rows}
    if rows:
        metrics["loss"] = summed.total.loss / rows
    return metrics
