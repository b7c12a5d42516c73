"""A result in words, for the terminal and the report alike."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from fedsift.store.guarantee import in_a_line

_ACTIONS = "relabel", "review", "fill"
_SITE_COLUMNS = {
    "name": "site",
    "rows": "rows",
    "estimated_noise": "noise",
    "wrong_before": "wrong before",
    "wrong_after": "wrong after",
    "relabel": "relabel",
    "review": "review",
    "next_finds": "wrong in next 50",
    "accuracy": "accuracy",
    "accuracy_alone": "alone",
}


def show(value: Any) -> str:
    if value is None:
        return "–"
    if isinstance(value, float):
        return f"{value:.1%}"
    return f"{value:,}" if isinstance(value, int) else str(value)


def noise_words(noise: dict[str, Any]) -> tuple[str, str]:
    """Return a name and a value for the ``noise`` of result.json."""
    if noise["basis"] == "reviewed":
        interval = f"95% interval {show(noise['low'])} to {show(noise['high'])}"
        return "Reviewed noise", f"{show(noise['estimate'])} of labels still wrong ({interval})"
    if noise["estimate"] is None:
        return "Noise", "unknown until some labels are reviewed"
    hidden = "mistakes that follow the features stay hidden until a review"
    return "Visible noise", f"{show(noise['estimate'])}, a lower bound: {hidden}"


def what_was_marked(sites: Iterable[Mapping[str, Any]]) -> str:
    """Say in a sentence what an audit did, from each site's totals of the actions."""
    counts = Counter[str]()
    for site in sites:
        counts.update({action: site[action] for action in _ACTIONS})
    marked = [f"{rows:,} to {action}" for action, rows in counts.items() if rows]
    if not marked:
        return "No row is flagged or filled."
    return f"Rows marked all the same: {', '.join(marked)}."


def _sets_words(result: dict[str, Any]) -> str:
    """Say what was assumed of the rows with several labels, and which rows the scores are of."""
    words = f"{result['label_sets']:,} rows have several; exactly one of each was taken to be true"
    if result["accuracy"] is None:
        return words
    if result["test_labels"] == "true":
        return f"{words}. Accuracy is on the {result['scored_on']} rows' true labels"
    return f"{words}. Accuracy is only on {result['scored_on']} rows with a single label"


def _noise_cell(site: dict[str, Any]) -> str:
    noise = site.get("noise", {"basis": "visible", "estimate": site.get("estimated_noise")})
    if noise["basis"] == "reviewed":
        return f"{show(noise['estimate'])} ({noise['low']:.0%} to {noise['high']:.0%})"
    return "–" if noise["estimate"] is None else f"≥ {show(noise['estimate'])}"


def round_line(metrics: dict[str, Any], of: int | None = None) -> str:
    words = [f"Round {metrics['round']}" + (f"/{of}" if of else "")]
    shown = ("loss", "accuracy", "stopping_accuracy")
    words += [f"{key} {metrics[key]:.3f}" for key in shown if metrics.get(key)]
    if "failed" in metrics:
        words.append(f"{len(metrics['failed'])} site(s) failed")
    return "  ".join(words)


def headline(result: dict[str, Any]) -> list[list[str]]:
    """Return a name and a value for each main metric that the run has."""
    sites, labels = result["sites"], result.get("labels", {})
    rows = sum(site["rows"] or 0 for site in sites)
    counts = {"sites": len(sites), "rows": rows, "rounds": result["rounds"]}
    size = ", ".join(f"{count:,} {name}" for name, count in counts.items() if count)
    lines = [["Run", f"{result['strategy']}: {size}, {result['seconds']['total']:.0f} s"]]
    if result["accuracy"] is not None:
        scores = f"{show(result['accuracy'])} (balanced {show(result['balanced_accuracy'])})"
        if result.get("test_labels") == "given":
            scores += " against the given labels, wrong ones included"
        lines.append([f"{result['scored_on'].capitalize()} accuracy", scores])
    if result.get("label_sets"):
        lines.append(["Sets of labels", _sets_words(result)])
    if (auc := result.get("roc_auc")) is not None:
        lines.append(["ROC-AUC", f"{auc:.3f}"])
    if own := result.get("accuracy_reviewed"):
        interval = f"95% interval {show(own['low'])} to {show(own['high'])}"
        rows_used = f"by {own['rows']:,} decided test rows"
        lines.append(["Reviewed accuracy", f"{show(own['estimate'])} ({interval}), {rows_used}"])
    if "noise" in result and "privacy" not in result:
        lines.append([*noise_words(result["noise"])])
    if labels.get("wrong_before") is not None:
        before, after = show(labels["wrong_before"]), show(labels["wrong_after"])
        lines.append(["Wrong labels", f"{before} before, {after} after"])
    if labels.get("missing") or labels.get("ambiguous"):
        shares = f"{show(labels['missing'])} missing, {show(labels['ambiguous'])} ambiguous"
        lines.append(["Open labels", f"{shares}; {show(labels['filled_right'])} of fills right"])
    actions = [f"{sum(site.get(action, 0) for site in sites):,} to {action}" for action in _ACTIONS]
    lines.append(["Privacy", in_a_line(result.get("privacy_level", "open"), result.get("privacy"))])
    if "privacy" in result:
        actions = ["the totals stay at the sites"]
    auroc = result.get("audit", {}).get("auroc")
    lines.append(["Audit", ", ".join(actions) + ("" if auroc is None else f"; AUROC {auroc:.3f}")])
    return lines


def check_lines(actions: list[str], notes: list[str], noise: dict[str, Any]) -> list[str]:
    """Return what ``fedsift check`` says of the rows that have these actions."""
    counts = ", ".join(f"{actions.count(action):,} to {action}" for action in _ACTIONS)
    figures = [": ".join(noise_words(noise)), f"Audit: {len(actions):,} rows; {counts}"]
    return [f"Note: {note}" for note in notes] + figures


def noisiest_sites(result: dict[str, Any]) -> list[dict[str, Any]]:
    return sorted(result["sites"], key=lambda site: -site.get("estimated_noise", 0))


def site_table(sites: list[dict[str, Any]]) -> tuple[list[str], list[list[str]]]:
    """Return a header and a row for each site."""
    keys = [key for key in _SITE_COLUMNS if any(site.get(key) is not None for site in sites)]
    finds = [{"next_finds": round(s["next_finds"])} if "next_finds" in s else {} for s in sites]
    shown = [s | {"estimated_noise": _noise_cell(s)} | f for s, f in zip(sites, finds, strict=True)]
    rows = [[show(site.get(key)) for key in keys] for site in shown]
    return [_SITE_COLUMNS[key] for key in keys], rows


def confused(site: dict[str, Any]) -> str:
    """Name a site's two commonest mistakes."""
    pairs = site.get("confusions", [])[:2]
    return ", ".join(f"{pair['probably']} → {pair['given']} ({pair['rows']:,})" for pair in pairs)
