"""Say what is known of the share of wrong labels, and no more.

A ``noise`` is that of result.json. With the basis "visible", ``low`` is a lower bound at 95%, and
``estimate`` is None where the data cannot tell. With "reviewed", there is a 95% interval.
``low`` is None where no bound is known.
"""

import math
from typing import Any

Noise = dict[str, Any]
SiteResult = dict[str, Any]  # one of result.json's sites

REVIEW_A_SAMPLE = "review 50 rows"

_CLEAN_NOISE = 0.02  # share of a site's labels
_CLEAN_RELABELS = 0.005  # share of a site's rows
_SMALL_SHARE = 0.03  # below it, a percentage is shown with a decimal


def noise_words(noise: Noise) -> tuple[str, str]:
    """Return a name and a value, for a line of a summary."""
    if noise["basis"] == "reviewed":
        interval = f"95% interval {noise['low']:.1%} to {noise['high']:.1%}"
        return "Reviewed noise", f"{noise['estimate']:.1%} of labels still wrong ({interval})"
    if noise["estimate"] is None:
        return "Noise", f"cannot tell: {REVIEW_A_SAMPLE}"
    words = f"about {_percentage(noise['estimate'])}"
    bound = _lower_bound(noise)
    if bound:
        words += f", and at least {bound}"
    elif noise["low"] == 0:
        words += ", and possibly none"
    return "Visible noise", f"{words}; mistakes that follow the features stay hidden until a review"


def noise_cell(site: SiteResult) -> str | None:
    """Return a site's noise in short, or None if it has reported on no single label."""
    noise = site_noise(site)
    if noise["basis"] == "reviewed":
        return f"{noise['estimate']:.1%} ({noise['low']:.0%} to {noise['high']:.0%})"
    if noise["estimate"] is None:
        return "cannot tell" if any(site.get("counts", ())) else None
    bound = _lower_bound(noise)
    if bound:
        return f"{_percentage(noise['estimate'])}, at least {bound}"
    return _percentage(noise["estimate"])


def site_noise(site: SiteResult) -> Noise:
    """Return a site's noise. If the site has reported none, ``estimate`` and ``low`` are None."""
    noise: Noise = site.get("noise", {"estimate": None, "low": None, "basis": "visible"})
    return noise


def is_clean(totals: dict[str, Any], noise: Noise) -> bool:
    """Say whether the data shows a site's labels to be clean.

    Args:
        totals: The site's ``rows``, and how many of them to ``relabel``.
        noise: The site's noise.
    """
    if noise["estimate"] is None or noise["low"] != 0:
        return False
    has_few_relabels = totals["relabel"] <= _CLEAN_RELABELS * totals["rows"]
    return bool(noise["estimate"] < _CLEAN_NOISE and has_few_relabels)


def clearly_noisier(sites: list[SiteResult]) -> list[SiteResult]:
    """Return the sites that clearly have more wrong labels than the cleaner ones.

    The audit has marked such a site, or its reviewed interval lies wholly above another site's.
    """
    noises = [site_noise(site) for site in sites]
    reviewed_highs = [noise["high"] for noise in noises if noise["basis"] == "reviewed"]
    noisier = []
    for site, noise in zip(sites, noises, strict=True):
        is_above_another = noise["basis"] == "reviewed" and noise["low"] > min(reviewed_highs)
        if site.get("noisier") or is_above_another:
            noisier.append(site)
    return sorted(noisier, key=lambda site: -site.get("estimated_noise", 0))


def _percentage(share: float) -> str:
    return f"{share:.1%}" if share < _SMALL_SHARE else f"{share:.0%}"


def _lower_bound(noise: Noise) -> str | None:
    """Return ``low`` rounded down, so that it is still a bound, or None if that leaves zero."""
    low = noise["low"] or 0
    steps = 1000 if low < _SMALL_SHARE else 100
    whole_steps = math.floor(round(low * steps, 9))  # 0.29 × 100 is just under 29
    return _percentage(whole_steps / steps) if whole_steps else None
