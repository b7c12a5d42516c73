"""How the shared model compares with a site's own, on the site's test rows."""

from fedsift.core.errors import counted
from fedsift.evaluation.metrics.paired import Alone, Paired, PairedBrier
from fedsift.reports.markup.html import Section, fragment

_SHARED = "The shared model"
_ADAPTED = "The adapted model"
_DIFFERENCE = "Difference from the shared model (95% range)"

_TEMPLATE = """\
<p>The shared model was trained by all sites together, and the site's own model on this site's rows
only. Both were tried on {{ test_rows }} of this site that neither was trained on.
{%- if is_adapted %} The adapted model is the shared one after a little more training here.
{%- endif %}</p>
{% call table("", comparison[0]) %}{% for cells in comparison[1:] %}
<tr><th scope="row">{{ cells[0] }}{% for cell in cells[1:] %}<td>{{ cell }}{% endfor %}
{% endfor %}{% endcall %}
<p class="small muted">
{%- if by_brier %}A class is rare here, so the share of matching labels says little. The error
(Brier score) is how far a model's chances lie from the labels: lower is better. The ranking
(ROC-AUC) is 1 if it tells the classes apart perfectly, and 0.5 if it guesses.
{% endif %}A difference is clear only if its range leaves out 0. The models are scored against the
labels that the run had, wrong ones included, so one that has learned this site's mistakes gains by
that. A later review does not change these figures.</p>
"""


def comparison_section(alone: Alone | None) -> Section | None:
    """Show the figures behind the answer on the model, if the site has compared the two."""
    if alone is None:
        return None
    body = fragment(
        _TEMPLATE,
        test_rows=counted(sum(alone.shared), "row"),
        comparison=_comparison_table(alone),
        is_adapted=bool(alone.adapted),
        by_brier=bool(alone.brier),
    )
    return Section("alone", "The shared model against the site's own", body)


def _comparison_table(alone: Alone) -> list[list[str]]:
    """Return a header, and a row for each model."""
    site_model = f"The site's own model ({alone.model})"
    if alone.brier:
        return _by_brier_score(site_model, alone.brier, alone.adapted_brier)
    return _by_accuracy(site_model, alone.shared, alone.adapted)


def _by_accuracy(site_model: str, shared: Paired, adapted: Paired | None) -> list[list[str]]:
    shared_accuracy, site_accuracy = shared.accuracies
    rows = [
        ["Model", "Matches the label", _DIFFERENCE],
        [_SHARED, f"{shared_accuracy:.1%}", ""],
        [site_model, f"{site_accuracy:.1%}", _percentage_points(_negated(shared.lead))],
    ]
    if adapted:
        rows.append([_ADAPTED, f"{adapted.accuracies[0]:.1%}", _percentage_points(adapted.lead)])
    return rows


def _by_brier_score(
    site_model: str, shared: PairedBrier, adapted: PairedBrier | None
) -> list[list[str]]:
    """Compare by Brier score. The better model has the lower score, so a negative difference."""
    site_difference = _brier_difference(shared.lead)
    rows = [
        ["Model", "Ranking", "Error", _DIFFERENCE],
        [_SHARED, _auc(shared.first_auc), f"{shared.first:.4f}", ""],
        [site_model, _auc(shared.second_auc), f"{shared.second:.4f}", site_difference],
    ]
    if adapted:
        difference = _brier_difference(_negated(adapted.lead))
        rows.append([_ADAPTED, _auc(adapted.first_auc), f"{adapted.first:.4f}", difference])
    return rows


def _negated(lead: dict[str, float]) -> dict[str, float]:
    # Subtracting from 0 never gives a negative zero.
    return {"estimate": 0 - lead["estimate"], "low": 0 - lead["high"], "high": 0 - lead["low"]}


def _percentage_points(lead: dict[str, float]) -> str:
    points = {name: 100 * share for name, share in lead.items()}
    return "{estimate:+.1f} points ({low:+.1f} to {high:+.1f})".format(**points)


def _brier_difference(lead: dict[str, float]) -> str:
    return "{estimate:+.4f} ({low:+.4f} to {high:+.4f})".format(**lead)


def _auc(value: float | None) -> str:
    return "–" if value is None else f"{value:.3f}"
