"""The report's section on the rounds of training: a small chart for each figure of metrics.jsonl.

These figures are the method's own. Where one looks like a figure elsewhere on the page, as the
model's accuracy or the audit's corrections do, its caption tells the two apart.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from markupsafe import Markup

from fedsift.core.metrics import flat_metrics
from fedsift.reports.markup.html import Section, fragment
from fedsift.reports.markup.line_chart import CHART_STYLE, Axis, line_chart
from fedsift.reports.wording.scored_rows import has_given_labels

_MAX_CURVES = 21

_TEMPLATE = """{{ style }}
<style>
#curves h3 { margin: 1rem 0 .2rem; font-size: .95rem }
#curves dt { color: inherit; font-weight: 600 }
#curves figure { display: grid; grid-row: span 3; grid-template-rows: subgrid; gap: 0 }
</style>
{% if not curves %}<p>Nothing was measured during training.</p>{% else %}
<p>The model is trained in rounds. In each, the sites work on their own rows, and their results are
combined. These figures are those of the training method, {{ strategy }}, and not the audit's.
{% if round_count == 1 %}This run had a single round, so there are no curves.{% endif %}</p>
{% if curves|rejectattr("finished", "none")|list %}
<p>After the last round, the model is finished and scored again, in full precision. Finishing may
choose its best round, refit its last step or adapt it to each site. So a figure can end elsewhere
than the one in the rest of this report.</p>{% endif %}
{% endif %}
{% if drawn %}<div class="panels">{% for curve in drawn %}
<figure><h3>{{ curve.title }}</h3>{{ curve.chart() }}
<figcaption>{{ curve.last_words }} {{ curve.caption }}</figcaption></figure>
{% endfor %}</div>{% endif %}
{% if single %}{% if drawn %}<h3>Measured in one round only</h3>{% endif %}
<dl class="facts">{% for curve in single %}
<dt>{{ curve.title }}</dt>
<dd>{{ curve.last_words }} <span class="muted">{{ curve.caption }}</span></dd>
{% endfor %}</dl>{% endif %}
{% if left_out %}<p>metrics.jsonl has {{ left_out|grouped }} more that the method logged.</p>
{% endif %}"""


class _Metric(NamedTuple):
    title: str
    meaning: str = ""
    is_share: bool = False


_RANKING = "1 is perfect, and 0.5 is guessing (AUROC)."

_METRICS = {
    "accuracy": _Metric("Accuracy", "The share of {rows} that the model gets right.", True),
    "worst_site_accuracy": _Metric(
        "Accuracy at the worst site", "That need not be the same site in each round.", True
    ),
    "stopping_accuracy": _Metric(
        "Accuracy on the rows that decide when to stop", "The model does not train on them.", True
    ),
    "loss": _Metric("Training loss", "How far the model is from its labels. It should fall."),
    "labels.memorised": _Metric(
        "Wrong labels that the model repeats",
        "The share of wrong labels that it has memorised. Lower is better.",
        True,
    ),
    "labels.wrong_in_training": _Metric(
        "Wrong labels that the method trains on",
        "Their share in the training rows, with any changes of the method's own.",
        True,
    ),
    "labels.relabel_precision": _Metric(
        "The method's changes that are right",
        "Among all labels that it has changed so far (precision).",
        True,
    ),
    "labels.relabel_recall": _Metric(
        "Faulty labels that the method has put right",
        "Among the wrong, missing and ambiguous labels (recall).",
        True,
    ),
    "suspicion.row_auroc": _Metric("How well the method spots wrong labels", _RANKING),
    "suspicion.site_auroc": _Metric("How well the method spots sites with wrong labels", _RANKING),
    "megabytes": _Metric("Megabytes sent and received so far", "By all sites, without the audit."),
    "orthogonality": _Metric(
        "How far apart the model holds the classes", "1 is as far as can be (orthogonality)."
    ),
    "relabelled": _Metric(
        "Labels that the method changed in a round",
        "These changes serve training only. They are not the audit's corrections.",
    ),
    "relabel_precision": _Metric(
        "The method's changes in a round that are right", "Among that round's alone.", True
    ),
}
_NOT_DRAWN = {"round", "sites", "rows", "seconds", "balanced_accuracy", "correcting_sites"}
_SCORED_AGAIN = ("accuracy", "worst_site_accuracy", "labels.memorised")  # on the finished model


@dataclass(frozen=True)
class _Curve:
    """One figure by round.

    Attributes:
        title: Its name.
        caption: What it means, and how it differs from any similar figure on the page.
        is_share: Whether it runs from 0 to 1.
        points: Each round with its value.
        finished: The finished model's value, if that differs from the last round's.
    """

    title: str
    caption: str
    is_share: bool
    points: list[tuple[int, float]]
    finished: float | None

    @property
    def last_words(self) -> str:
        """A sentence with the last value."""
        return f"{self._point_words(self.points[-1])}."

    def chart(self) -> Markup:
        """Draw the curve, with a ring for the finished model."""
        rounds = [number for number, _ in self.points]
        values = [value for _, value in self.points]
        ring = None
        if self.finished is not None:
            ring = (rounds[-1], self.finished)
            values.append(self.finished)
        highest = max(self.points, key=lambda point: point[1])
        lowest = min(self.points, key=lambda point: point[1])
        description = (
            f"{self.title}, by round. It goes from {self._point_words(self.points[0])} to "
            f"{self._point_words(self.points[-1])}. Its highest is {self._point_words(highest)}, "
            f"and its lowest is {self._point_words(lowest)}."
        )
        x = Axis.around(rounds, "round")
        y = Axis.around(values, is_vertical=True, is_share=self.is_share)
        return line_chart(x, y, self.points, description, ring=ring)

    def _point_words(self, point: tuple[int, float]) -> str:
        number, value = point
        return f"{_value_text(value, self.is_share)} in round {number:,}"


def training_section(result: dict[str, Any], history: list[dict[str, Any]]) -> Section:
    """Return the section, from result.json and the lines of metrics.jsonl."""
    by_key = _points_by_key(history)
    curves = [_curve(key, points, result) for key, points in by_key.items()][:_MAX_CURVES]
    body = fragment(
        _TEMPLATE,
        style=CHART_STYLE,
        strategy=result["strategy"],
        round_count=len(history),
        curves=curves,
        drawn=[curve for curve in curves if len(curve.points) > 1],
        single=[curve for curve in curves if len(curve.points) == 1],
        left_out=len(by_key) - len(curves),
    )
    return Section("curves", "How training went", body)


def _points_by_key(history: list[dict[str, Any]]) -> dict[str, list[tuple[int, float]]]:
    """Return the known metrics by round, and then any other number that the method has logged."""
    by_key: dict[str, list[tuple[int, float]]] = {key: [] for key in _METRICS}
    total_bytes = 0
    has_relabels = False
    for line in history:
        flat = flat_metrics(line)
        total_bytes += flat.get("bytes.up", 0) + flat.get("bytes.down", 0)
        has_relabels |= bool(flat.get("labels.relabelled"))
        if total_bytes:
            flat.setdefault("megabytes", total_bytes / 1e6)
        for key, value in flat.items():
            is_logged_by_method = key in line and key not in _NOT_DRAWN  # so it is not nested
            if (key in _METRICS or is_logged_by_method) and _can_be_drawn(value):
                by_key.setdefault(key, []).append((line["round"], value))
    if not has_relabels:
        del by_key["labels.relabel_recall"]
    return {key: points for key, points in by_key.items() if points}


def _can_be_drawn(value: Any) -> bool:
    """Say whether a value is a number, and no boolean, that cannot overflow an axis."""
    return type(value) in (int, float) and abs(value) < 1e300


def _curve(key: str, points: list[tuple[int, float]], result: dict[str, Any]) -> _Curve:
    """Describe one metric. The caption says where result.json has a different figure for it."""
    metric = _METRICS.get(key, _Metric(key, "The method logs this figure."))
    rows = f"{result['scored_on']} rows"
    if has_given_labels(result):
        rows += ", by their given labels,"
    sentences = [metric.meaning.format(rows=rows)]

    final_figures = flat_metrics(result)
    finished = final_figures.get(key) if key in _SCORED_AGAIN else None
    _, last_value = points[-1]
    if finished is not None and f"{finished:.1%}" == f"{last_value:.1%}":
        finished = None
    if finished is not None:
        ring = ", the ring," if len(points) > 1 else ""
        sentences.append(f"The finished model{ring} has {finished:.1%}.")

    after_audit = final_figures.get("labels.wrong_after")
    if key == "labels.wrong_in_training" and after_audit is not None:
        sentences.append(
            f"It is not the audit's figure: after the audit's corrections, {after_audit:.1%} of "
            "the labels are wrong."
        )
    return _Curve(metric.title, " ".join(sentences), metric.is_share, points, finished)


def _value_text(value: float, is_share: bool) -> str:
    if is_share:
        return f"{value:.1%}"
    if isinstance(value, int) or 100 <= abs(value) < 1e12:
        return f"{value:,.0f}"
    return f"{value:.3g}"
