"""What to do after a run, in plain words."""

import shlex
from collections.abc import Iterator
from typing import Any

from fedsift.core.errors import some

_CLEAN_NOISE, _CLEAN_RELABELS = 0.02, 0.005  # shares of a site's rows


def is_clean(site: dict[str, Any]) -> bool:
    """Take a site's ``rows``, ``relabel`` and ``estimated_noise``, if it has one."""
    noise = site.get("estimated_noise")
    few = site.get("relabel", 0) <= _CLEAN_RELABELS * (site["rows"] or 0)
    return noise is not None and noise < _CLEAN_NOISE and few


def next_steps(result: dict[str, Any], folder: str = "DIR") -> Iterator[str]:
    sites, folder = result["sites"], shlex.quote(folder)
    if checks := [note for note in result["notes"] if note.startswith("Check ")]:
        more = f" The notes have {len(checks) - 1} more." if len(checks) > 1 else ""
        yield f"Mend the files first, and run again. {checks[0]}{more}"
    how = "Each site's audit.html lists its rows."
    if result.get("reviewable"):
        how = f"Run: fedsift review {folder if 'folder' in sites[0] else 'SITE_FOLDER'}"
    yield f"{_on_labels(result)} {how}"
    if fills := sum(site.get("fill", 0) for site in sites):
        yield f"Check the {fills:,} labels that are suggested. audit.csv marks them fill."
    if behind := [site["name"] for site in sites if site.get("gain", {}).get("high", 0) < 0]:
        yield f"At {some(behind, 3)}, a model of its own fits the labels better. See its page."
    if adapted := [site["name"] for site in sites if site.get("adapted")]:
        yield f"If the labels at {some(adapted, 3)} are right, use the adapted model in its folder."
    if result.get("reviewable"):
        yield f"Use the model: fedsift predict {folder} NEW.csv, or fedsift export for ONNX."


def _on_labels(result: dict[str, Any]) -> str:
    if "privacy" in result:
        return "Review the labels at each site. Their totals stay there."
    sites = [site for site in result["sites"] if any(site.get("counts", ()))]
    if sites and all(map(is_clean, sites)):
        return "The labels look clean. A review of a sample would measure what no audit can see."
    flagged = {s["name"]: s["relabel"] + s["review"] for s in sites if s["relabel"] + s["review"]}
    if not flagged or all("estimated_noise" not in site for site in sites):
        return "Review a sample of the labels, as the audit cannot tell which are wrong."
    worst, total = max(flagged, key=flagged.__getitem__), sum(flagged.values())
    first = f", first the {flagged[worst]:,}" if len(flagged) > 1 else ""
    return f"Review the {total:,} flagged labels{first} at {worst}."
