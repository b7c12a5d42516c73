"""Sites that drop out of a round, or straggle. Their delays are drawn, and never waited for."""

from collections.abc import Iterable

from fedsift.config.schema import Config
from fedsift.core.seeds import generator


def absentees(config: Config, sites: Iterable[str], round: int) -> dict[str, str]:
    """Return the sites from which no answer comes in time, each with the reason."""
    settings, absent = config.sites, {}
    for site in sites if settings.dropout or settings.stragglers else ():
        rng = generator(config.seed, "faults", site, round)
        away, slow = rng.random(2) < (settings.dropout, settings.stragglers)
        if away:
            absent[site] = "it dropped out (simulated)"
        elif slow and (delay := rng.exponential(settings.delay)) > settings.timeout:
            absent[site] = f"it took {delay:.3g} s, and has {settings.timeout:g} (simulated)"
    return absent
