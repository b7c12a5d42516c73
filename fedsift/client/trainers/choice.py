"""Which trainer a site uses."""

from fedsift.config.registry import STRATEGIES
from fedsift.config.schema import Config
from fedsift.core.evidence import is_ambiguous, is_informative
from fedsift.data.site_data import SiteData, is_featureless
from fedsift.privacy.limits import Limits

AMBIGUOUS_ABOVE = 0.1  # of the labelled rows
UNLABELLED_ABOVE = 0.5

REASONS = {"pta": "a graph", "dpcls": "candidate sets", "labelprop": "most labels missing"}


def named_trainer(config: Config, site: str) -> str:
    """Return the trainer that the settings name, with the strategy's own for auto."""
    name = config.trainer_at(site)
    return STRATEGIES.line(config.strategy.name).trainer if name == "auto" else name


def trainer_for(config: Config, site: SiteData) -> str:
    """Return the site's trainer. For auto, it follows from the site's own evidence."""
    may_pick = Limits.of(config).allows_exact_figures  # a pick tells of the site's labels
    if config.trainer_at(site.name) != "auto" or not may_pick:
        return named_trainer(config, site.name)
    strategy = STRATEGIES.line(config.strategy.name)
    evidence = site.without_held()
    labelled = is_informative(evidence)
    suits = {
        "pta": site.graph is not None and not is_featureless(site.features),
        "labelprop": 1 - labelled.mean() > UNLABELLED_ABOVE or site.graph is not None,
        "dpcls": is_ambiguous(evidence).sum() > AMBIGUOUS_ABOVE * labelled.sum(),
    }
    suited = (name for name, fits in suits.items() if fits and strategy.runs(name))
    return next(suited, strategy.trainer)
