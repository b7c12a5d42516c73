"""What the audit has found at each site, in the one order that advice, picture and tables share."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

from fedsift.evaluation.metrics.model_figures import Z_95
from fedsift.reports.answers.doubts import Doubts, far_more_doubted
from fedsift.reports.wording.noise import UNKNOWN_NOISE, Noise, is_clean, lower_bound
from fedsift.reports.wording.phrases import listed, short_name

SiteResult = dict[str, Any]  # one of result.json's sites

MAX_NAMES = 3  # of sites in one sentence


class Finding(Enum):
    """What can be claimed of a site's labels. The value is its name in a table."""

    WORSE = "clearly worse"  # than the cleaner sites
    WRONG = "has wrong labels"
    DOUBTED = "may have a problem"  # far more are in doubt than elsewhere, but nothing is proven
    UNPROVEN = "none proven wrong"  # though there is an estimate
    UNKNOWN = "cannot tell"
    CLEAN = "looks clean"
    NO_FIGURES = "no figures"  # no row has a single label, or the site has sent no totals

    @property
    def tone(self) -> str:
        """The stylesheet's class for this finding."""
        if self in (Finding.WORSE, Finding.WRONG):
            return "bad"
        return {Finding.DOUBTED: "warn", Finding.CLEAN: "good"}.get(self, "")


@dataclass(frozen=True)
class SiteFinding:
    """A site, with what was found there.

    Attributes:
        site: Its entry in result.json.
        finding: What can be claimed.
        stands_out: Whether it is clearly worse than the cleaner sites, or the audit doubts far more
            of its labels. Only then does the advice send the reader to some sites before others.
    """

    site: SiteResult
    finding: Finding
    stands_out: bool

    @property
    def name(self) -> str:
        """The site's name."""
        return str(self.site["name"])

    @property
    def has_figures(self) -> bool:
        """Whether the site has single labels, and has sent their totals."""
        return self.finding is not Finding.NO_FIGURES

    @property
    def noise(self) -> Noise:
        """The site's share of wrong labels."""
        return _noise(self.site)

    @property
    def doubted_share(self) -> float:
        """The share of the site's labels that the audit has corrected, or that need a look."""
        return Doubts.of(self.site).share


def site_findings(result: dict[str, Any]) -> list[SiteFinding]:
    """Return all sites, with the largest shares of wrong labels first.

    Where the audit cannot tell, the share in doubt stands in. Clean sites come after all those, and
    sites without figures come last.
    """
    sites = result["sites"]
    reviewed = [_noise(site) for site in sites if _noise(site)["basis"] == "reviewed"]
    lowest_high = min((noise["high"] for noise in reviewed), default=1.0)
    doubted = far_more_doubted(sites)
    findings = [_judge_site(site, lowest_high, site["name"] in doubted) for site in sites]
    return sorted(findings, key=_sort_key)


def first_to_review(findings: Sequence[SiteFinding]) -> Sequence[SiteFinding]:
    """Return the sites that stand out, and any that `site_findings` has put before one of those."""
    places = [place for place, each in enumerate(findings, 1) if each.stands_out]
    return findings[: max(places, default=0)]


def site_names(findings: Sequence[SiteFinding]) -> str:
    """Return "a and b", or for many sites "a, b, c and 27 more"."""
    names = [short_name(each.name) for each in findings[:MAX_NAMES]]
    if len(findings) > MAX_NAMES:
        names.append(f"{len(findings) - MAX_NAMES:,} more")
    return listed(names)


def _sort_key(entry: SiteFinding) -> tuple[bool, bool, float]:
    share = entry.noise["estimate"]
    if share is None:
        # The lower limit is taken, or tiny sites would come first by chance.
        share = Doubts.of(entry.site).share_limit(-Z_95)
    return not entry.has_figures, entry.finding is Finding.CLEAN, -share


def _judge_site(site: SiteResult, lowest_high: float, is_far_more_doubted: bool) -> SiteFinding:
    """Decide what can be claimed of one site.

    Args:
        site: Its entry in result.json.
        lowest_high: The lowest upper end of any site's reviewed interval.
        is_far_more_doubted: Whether `far_more_doubted` names it.
    """
    noise = _noise(site)
    if not any(site.get("counts", ())):
        return SiteFinding(site, Finding.NO_FIGURES, stands_out=False)

    is_above_another = noise["basis"] == "reviewed" and noise["low"] > lowest_high
    if noise["low"] and (site.get("noisier") or is_above_another):
        return SiteFinding(site, Finding.WORSE, stands_out=True)
    if lower_bound(noise):
        return SiteFinding(site, Finding.WRONG, is_far_more_doubted)
    if is_far_more_doubted and noise["basis"] == "visible":
        return SiteFinding(site, Finding.DOUBTED, stands_out=True)
    if noise["estimate"] is None:
        return SiteFinding(site, Finding.UNKNOWN, stands_out=False)
    finding = Finding.CLEAN if is_clean(site, noise) else Finding.UNPROVEN
    return SiteFinding(site, finding, stands_out=False)


def _noise(site: SiteResult) -> Noise:
    noise: Noise = site.get("noise", UNKNOWN_NOISE)
    return noise
