"""Find the sites whose labels the audit doubts far more than the others', with or without proof.

The bounds on wrong labels are cautious, and can miss the worst site. Its many labels in doubt still
make it the place to start a review. But their number alone is no evidence: where labels are poor at
all sites alike, it swings widely between them. So the site's labels must also agree with the judge
clearly less, by Cohen's κ, which allows for the site's mix of classes.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fedsift.auditing.stages.bounds import critical_value
from fedsift.auditing.stages.thresholds import FEW_DISPUTES, SITE_ALLOWANCE


@dataclass(frozen=True)
class Doubts:
    """How the audit sees the labels of one site, or of several together.

    Attributes:
        labelled: The number of rows with a single label.
        doubted: How many of those were corrected by the audit or need a look.
        kappa: Cohen's κ between the labels and the judge, or NaN if it is not known.
        kappa_variance: Its sampling variance.
    """

    labelled: int = 0
    doubted: int = 0
    kappa: float = math.nan
    kappa_variance: float = math.nan

    @classmethod
    def of(cls, site: dict[str, Any]) -> "Doubts":
        """Read one of result.json's sites.

        Its totals do not say whether a row that was marked unsure has a label. Each one without
        makes ``doubted`` too low by one. A site's own page has the rows, and counts them exactly.
        """
        labelled = sum(site.get("counts", ()))
        if not labelled:
            return cls()
        # The marked rows include every row without a single label, unless it has been dropped.
        marked = site["relabel"] + site["review"] + site["fill"]
        dropped = site.get("decisions", {}).get("dropped", 0)
        unlabelled = site["rows"] - labelled - dropped
        doubted = min(max(marked - unlabelled, 0), labelled)

        # The judge's mix of classes is not stored, so the labels' mix stands in for it.
        disputed_by_chance = 1 - sum((count / labelled) ** 2 for count in site["counts"])
        if "agreement" not in site or not disputed_by_chance:
            return cls(labelled, doubted)
        disputed = min((1 - site["agreement"]) * disputed_by_chance, 1)
        variance = disputed * (1 - disputed) / labelled / disputed_by_chance**2
        return cls(labelled, doubted, site["agreement"], variance)

    @classmethod
    def pooled(cls, sites: Sequence["Doubts"]) -> "Doubts":
        """Join one or more sites, each weighted by its labels."""
        labelled = sum(site.labelled for site in sites)
        variance = sum(site.kappa_variance * site.labelled**2 for site in sites) / labelled**2
        return cls(
            labelled=labelled,
            doubted=sum(site.doubted for site in sites),
            kappa=sum(site.kappa * site.labelled for site in sites) / labelled,
            kappa_variance=variance,
        )

    @property
    def share(self) -> float:
        """The share of the labels that are in doubt."""
        return self.doubted / max(self.labelled, 1)

    def share_limit(self, z: float) -> float:
        """Return Wilson's limit on `share` at a normal quantile. If z < 0, it is the lower."""
        spread = z * math.sqrt(self.doubted * (1 - self.share) + z**2 / 4)
        return (self.doubted + z**2 / 2 + spread) / (self.labelled + z**2)

    def kappa_limit(self, z: float) -> float:
        """Return the limit on `kappa` at a normal quantile. If z < 0, it is the lower."""
        return self.kappa + z * math.sqrt(self.kappa_variance)


def far_more_doubted(sites: Sequence[dict[str, Any]]) -> set[str]:
    """Name those of result.json's sites that stand out from the less doubted half of them.

    A site where a person has decided on rows is no yardstick, as that has taken its doubts away.
    """
    doubts = {site["name"]: Doubts.of(site) for site in sites}
    unreviewed = [doubts[site["name"]] for site in sites if "decisions" not in site]
    comparable = [site for site in unreviewed if not math.isnan(site.kappa)]
    comparable.sort(key=lambda site: site.share)
    if not comparable:
        return set()
    usual = Doubts.pooled(comparable[: max(len(comparable) // 2, 1)])

    z = critical_value(len(sites))  # Among many sites, some would stand out by chance.
    max_share = max(SITE_ALLOWANCE * usual.share_limit(z), FEW_DISPUTES)
    min_kappa = usual.kappa_limit(-z)
    return {
        name
        for name, site in doubts.items()
        if site.share_limit(-z) > max_share and site.kappa_limit(z) < min_kappa
    }
