"""Which trainer a site uses."""

from fedsift.config.registry import STRATEGIES
from fedsift.config.schema import Config
from fedsift.data.arrays import is_featureless
from fedsift.data.evidence import is_ambiguous, is_informative
from fedsift.data.site_data import SiteData
from fedsift.strategies.base import Strategy
from fedsift.strategies.private import PRIVATE

AMBIGUOUS_ABOVE = 0.1  # of the labelled rows
UNLABELLED_ABOVE = 0.5

REASONS = {"pta": "a graph", "dpcls": "candidate sets", "labelprop": "most labels missing"}


def strategy_for(config: Config) -> type[Strategy]:
    name = config.strategy.name
    return PRIVATE[name] if config.privacy.epsilon else STRATEGIES[name]


def asked_for(config: Config, site: str) -> str:
    """Return the trainer that the settings name for a site, which may be auto."""
    return (config.sites.trainers or {}).get(site, config.trainer.name)


def trainer_for(config: Config, site: SiteData) -> str:
    """Return the site's trainer. For auto, it follows from the site's own evidence."""
    if (name := asked_for(config, site.name)) != "auto":
        return name
    strategy, site = STRATEGIES.line(config.strategy.name), site.training()
    if config.privacy.epsilon:  # the pick would tell of the site's labels
        return strategy.trainer
    labelled = is_informative(site.evidence)
    suits = {
        "pta": site.graph is not None and not is_featureless(site.features),
        "labelprop": 1 - labelled.mean() > UNLABELLED_ABOVE or site.graph is not None,
        "dpcls": is_ambiguous(site.evidence).sum() > AMBIGUOUS_ABOVE * labelled.sum(),
    }
    suited = (name for name, fits in suits.items() if fits and strategy.runs(name))
    return next(suited, strategy.trainer)
