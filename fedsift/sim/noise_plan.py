"""Decide each site's kind of label noise, and its rate. Start at `plan_noise`."""

from collections.abc import Mapping
from itertools import cycle
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from fedsift.config.schema import Config, NoiseSettings
from fedsift.core.errors import InputError, nearest
from fedsift.core.seeds import generator
from fedsift.data.labels.coding import in_order
from fedsift.sim.user_partition import numbered_sites

T = TypeVar("T")


class PlannedNoise(NamedTuple):
    """A site's kind of noise, as the settings name it, and its rate from 0 to 1."""

    kind: str
    rate: float


def plan_noise(config: Config, sites: list[str]) -> dict[str, PlannedNoise]:
    """Return the noise of each of the sites that hold rows, and of any other deployed site.

    Raises:
        InputError: ``noise.kinds`` or ``noise.rates`` does not fit the sites.
    """
    noise = config.noise
    if not noise.changes_labels():
        return dict.fromkeys(sites, PlannedNoise("none", 0.0))

    # A deployed site draws the rates of all sites, so that its own is the same as in a simulation.
    sites = in_order(config.sites.names or ()) or sites
    # noise.kinds and noise.rates also cover the numbered sites that were dealt no rows.
    numbered = numbered_sites(config.sites.count) if config.sites.count else []
    all_sites = numbered if set(sites) <= set(numbered) else sites

    kinds = _site_kinds(noise, all_sites)
    if noise.rates:
        rates = _given_rates(noise.rates, all_sites)
    else:
        rng = generator(config.data_seed, "noise rates")
        drawn = draw_rates(noise, [kinds[site] for site in sites], rng)
        rates = dict(zip(sites, drawn.tolist(), strict=True))
    return {site: PlannedNoise(kinds[site], rates[site]) for site in sites}


def draw_rates(
    noise: NoiseSettings, kinds: list[str], rng: np.random.Generator
) -> NDArray[np.float64]:
    """Draw each site's rate. A share ρ of the sites has one from the range, and the others have 0.

    Args:
        noise: The ``noise.*`` keys.
        kinds: Each site's kind of noise. Linear rates span the range within each kind.
        rng: The source of all draws.
    """
    site_count = len(kinds)
    rates = np.zeros(site_count)
    if noise.sites == 0:
        return rates
    if noise.draw == "bernoulli":
        noisy_sites = np.flatnonzero(rng.random(site_count) < noise.sites)
    else:
        noisy_count = max(1, int(noise.sites * site_count + 0.5))
        noisy_sites = rng.permutation(site_count)[:noisy_count]

    low, high = noise.rate_range()
    if noise.spread != "linear":
        rates[noisy_sites] = rng.uniform(low, high, len(noisy_sites))
        return rates
    for kind in set(kinds):
        group = [site for site in sorted(noisy_sites) if kinds[site] == kind]
        rates[group] = np.linspace(low, high, len(group)) if len(group) > 1 else (low + high) / 2
    return rates


def _site_kinds(noise: NoiseSettings, sites: list[str]) -> dict[str, str]:
    """Return each site's kind. A list of kinds is dealt to the sites in turn."""
    kinds = noise.kinds or {}
    if isinstance(kinds, dict):
        return _by_name("noise.kinds", kinds, sites, default=noise.kind or "none")
    if len(kinds) > len(sites):
        raise InputError(f"noise.kinds has {len(kinds)} kinds, for {len(sites)} sites.")
    return dict(zip(sites, cycle(kinds)))


def _given_rates(rates: tuple[float, ...] | dict[str, float], sites: list[str]) -> dict[str, float]:
    """Return ``noise.rates`` by site. A site that is not named gets no noise."""
    if isinstance(rates, dict):
        return _by_name("noise.rates", rates, sites, default=0.0)
    if len(rates) != len(sites):
        raise InputError(f"noise.rates has {len(rates)} rates, for {len(sites)} sites.")
    return dict(zip(sites, rates, strict=True))


def _by_name(key: str, values: Mapping[str, T], sites: list[str], default: T) -> dict[str, T]:
    """Return each site's value of a setting that names some of the sites."""
    unknown = values.keys() - set(sites)
    if unknown:
        name = min(unknown)
        raise InputError(f"{key}: no site is called {name!r}. {nearest(name, sites)}")
    return {site: values.get(site, default) for site in sites}
