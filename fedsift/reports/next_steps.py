"""What to do after a run, in plain words."""

import shlex
from collections.abc import Iterator
from typing import Any

from fedsift.core.errors import some
from fedsift.reports.noise_wording import (
    REVIEW_A_SAMPLE,
    Noise,
    clearly_noisier,
    is_clean,
    site_noise,
)

_CANNOT_TELL = f"The audit cannot tell how many labels are wrong: {REVIEW_A_SAMPLE}."
_NONE_FLAGGED = f"No label is flagged, but some may be wrong: {REVIEW_A_SAMPLE}."
_NOT_LEARNED = (
    "The model has not learned: on the {scored_on} rows, it is not clearly better than always "
    "giving the class shares. Do not rely on it. Other columns, more rows or more rounds may help."
)


def next_steps(result: dict[str, Any], folder: str = "DIR") -> Iterator[str]:
    """Yield the steps for a run's result.json, the most urgent first."""
    sites = result["sites"]
    folder = shlex.quote(folder)
    checks = [note for note in result["notes"] if note.startswith("Check ")]
    if checks:
        more = f" The notes have {len(checks) - 1} more." if len(checks) > 1 else ""
        yield f"Mend the files first, and run again. {checks[0]}{more}"
    how = "Each site's audit.html lists its rows."
    if result.get("reviewable"):
        target = folder if "folder" in sites[0] else "SITE_FOLDER"
        how = f"Run: fedsift review {target}"
    yield f"{_advice_on_labels(result)} {how}"
    fills = sum(site.get("fill", 0) for site in sites)
    if fills:
        yield f"Check the {fills:,} labels that are suggested. audit.csv marks them fill."
    better_alone = [site["name"] for site in sites if _does_better_alone(site)]
    if better_alone:
        names = some(better_alone, 3)
        yield f"At {names}, a model of its own fits the labels better. See its page."
    adapted = [site["name"] for site in sites if site.get("adapted")]
    if adapted:
        yield f"If the labels at {some(adapted, 3)} are right, use the adapted model in its folder."
    if result.get("model_learned") is False:
        yield _NOT_LEARNED.format(scored_on=result["scored_on"])
    elif result.get("reviewable"):
        yield f"Use the model: fedsift predict {folder} NEW.csv, or fedsift export for ONNX."


def site_next_step(totals: dict[str, Any], noise: Noise) -> str:
    """Say what to do about one site's labels.

    Args:
        totals: The site's ``rows``, and how many of them to ``relabel`` and to ``review``.
        noise: The site's noise.
    """
    if noise["estimate"] is None:
        return _CANNOT_TELL
    if is_clean(totals, noise):
        return (
            "This site's labels look clean. Only a review of a sample can show mistakes that "
            "follow the features."
        )
    flagged = _flagged_count(totals)
    if flagged:
        return f"Review the {flagged:,} flagged labels, from the top of the list below."
    return _NONE_FLAGGED


def _advice_on_labels(result: dict[str, Any]) -> str:
    if "privacy" in result:
        return "Review the labels at each site. Their totals stay there."
    sites = [site for site in result["sites"] if any(site.get("counts", ()))]
    is_estimated = any(site_noise(site)["estimate"] is not None for site in sites)
    overall = result.get("noise")
    if not is_estimated or (overall and overall["estimate"] is None):
        advice = _CANNOT_TELL
    elif all(is_clean(site, site_noise(site)) for site in sites) and overall and not overall["low"]:
        return "The labels look clean. A review of a sample would measure what no audit can see."
    else:
        flagged = sum(map(_flagged_count, sites))
        advice = f"Review the {flagged:,} flagged labels." if flagged else _NONE_FLAGGED
    noisier = [site["name"] for site in clearly_noisier(sites)]
    if noisier:
        advice += f" Start at {some(noisier, 3)}, where clearly more are wrong."
    return advice


def _flagged_count(totals: dict[str, Any]) -> int:
    return int(totals["relabel"] + totals["review"])


def _does_better_alone(site: dict[str, Any]) -> bool:
    """Say whether a site's local model clearly beats the shared one.

    Where a class is rare, the site has compared Brier scores, and those decide.
    """
    gain = site.get("brier_gain") or site.get("gain")
    return gain is not None and gain["high"] < 0
