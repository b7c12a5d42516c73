"""The table under "Did federating help?" on a site's page."""

from fedsift.evaluation.metrics.paired import Alone, Paired, PairedBrier

_DIFFERENCE = "against the shared model, with a 95% interval"
_ADAPTED = "Shared, then adapted here"


def comparison_table(alone: Alone) -> list[list[str]]:
    """Return the header, and a row for each model."""
    site_model = f"This site alone: {alone.model}"
    if alone.brier:
        return _by_brier_score(site_model, alone.brier, alone.adapted_brier)
    return _by_accuracy(site_model, alone.shared, alone.adapted)


def _by_accuracy(site_model: str, shared: Paired, adapted: Paired | None) -> list[list[str]]:
    shared_accuracy, site_accuracy = shared.accuracies
    rows = [
        ["model", "accuracy", _DIFFERENCE],
        ["Shared", f"{shared_accuracy:.1%}", ""],
        [site_model, f"{site_accuracy:.1%}", _points(_negated(shared.lead))],
    ]
    if adapted:
        rows.append([_ADAPTED, f"{adapted.accuracies[0]:.1%}", _points(adapted.lead)])
    return rows


def _by_brier_score(
    site_model: str, shared: PairedBrier, adapted: PairedBrier | None
) -> list[list[str]]:
    """The model that leads has the lower score, so its difference is negative."""
    rows = [
        ["model", "ROC-AUC", "Brier score", _DIFFERENCE],
        ["Shared", _auc(shared.first_auc), f"{shared.first:.4f}", ""],
        [site_model, _auc(shared.second_auc), f"{shared.second:.4f}", _difference(shared.lead)],
    ]
    if adapted:
        difference = _difference(_negated(adapted.lead))
        rows.append([_ADAPTED, _auc(adapted.first_auc), f"{adapted.first:.4f}", difference])
    return rows


def _negated(lead: dict[str, float]) -> dict[str, float]:
    # Subtracting from 0 never gives a negative zero.
    return {"estimate": 0 - lead["estimate"], "low": 0 - lead["high"], "high": 0 - lead["low"]}


def _points(lead: dict[str, float]) -> str:
    points = {name: 100 * share for name, share in lead.items()}
    return "{estimate:+.1f} points ({low:+.1f} to {high:+.1f})".format(**points)


def _difference(lead: dict[str, float]) -> str:
    return "{estimate:+.4f} ({low:+.4f} to {high:+.4f})".format(**lead)


def _auc(value: float | None) -> str:
    return "–" if value is None else f"{value:.3f}"
