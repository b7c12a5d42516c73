"""The report's section on the model by class: its commonest errors, and every class, worst first.

Nothing is cut. The pairs that are listed and the stated rest add up to all of the model's errors,
and each class has a row. The matrix is shown whole, or not at all.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedsift.core.errors import counted
from fedsift.evaluation.metrics.model_figures import MIN_TEST_ROWS, share_interval
from fedsift.reports.markup.count_grid import MAX_COLUMNS, count_grid
from fedsift.reports.markup.html import Section, fragment
from fedsift.reports.wording.scored_rows import (
    has_given_labels,
    scored_row_count,
    scored_rows_words,
)

_MAX_PAIRS = 10
_OPEN_CLASSES = 10  # the others are one click away

# On a phone, a class's name takes a line of its own, above its figures.
_TEMPLATE = """<style>
#by-class small { display: block; font-size: .8rem; font-weight: 400; color: var(--muted) }
#by-class .scores { table-layout: fixed; width: min(100%, 52rem) }
#by-class .scores tbody :is(th, td) { vertical-align: top }
#by-class .scores thead th:nth-child(1) { width: 38% }
#by-class .scores thead th:nth-child(2) { width: 28% }
#by-class .scores thead th:nth-child(4) { width: 15% }
#confused-pairs td:nth-child(2) { overflow-wrap: anywhere }
#confused-pairs td:last-child { white-space: nowrap }
@media (max-width: 560px) {
  #by-class .scores tr { display: grid; grid-template-columns: 9fr 6fr 5fr; align-items: end;
                         padding: .35rem 0; border-bottom: 1px solid var(--line) }
  #by-class .scores tbody tr { align-items: start }
  #by-class .scores tr > * { width: auto !important; padding: 0 .3rem 0 0; border: 0 }
  #by-class .scores tr > :first-child { grid-column: 1 / -1; font-weight: 600 }
}
</style>
{% macro class_table(classes, label) %}{% call table("scores", class_header, label) %}
{% for each in classes %}
<tr><th scope="row">{{ each.name }}
{%- if each.taken_for %}<small>most often taken for {{ each.taken_for }}</small>{% endif %}</th>
{% if each.rows %}
<td>{{ bar(each.recall, each.recall_words) }}<small>{{ each.found_words }}</small></td>
{% else %}<td>–<small>no {{ scored_on }} rows</small></td>{% endif %}
<td>{{ each.precision_words }}<small>{{ each.predicted_words }}</small></td>
<td>{{ "–" if each.roc_auc is none else "%.3f" % each.roc_auc }}</td></tr>
{% endfor %}{% endcall %}{% endmacro %}
<p>{{ scored_rows }} <strong>It gets {{ error_count|grouped }} of them wrong.</strong>
{% if has_given_labels and pairs %}
In some of those, the model may be right and the label wrong.
{% endif %}{{ own_models_words }}</p>
{% if pairs %}<div id="confused-pairs"><h3>Classes that it confuses most</h3>
{% if pairs[1:] and pairs[0].rows == 1 %}<p>No pair occurs twice, so none stands out.</p>{% endif %}
{% call table("", pair_header, "Confused classes") %}{% for pair in pairs %}
<tr><th scope="row">{{ pair.label|breakable }}</th><td>{{ pair.predicted|breakable }}</td>
<td>{{ pair.rows|grouped }} <span class="muted">of {{ pair.label_rows|grouped }}</span></td></tr>
{% endfor %}{% endcall %}</div>{% endif %}
{% if rest_words %}<p id="other-errors">{{ rest_words }}</p>{% endif %}
<div id="every-class"><h3>Every class, the worst first</h3>
<p>“Found” is the share of a class's rows that the model recognises. In brackets is the range in
which that share likely lies, at 95% confidence. The order follows the top of that range, so that a
class with few rows does not come first too easily.
{{- few_rows_words }}</p>
{{ class_table(classes[:open_classes], "The worst classes") }}
{% if classes[open_classes:] %}<details><summary>Show the remaining {{ remaining }}</summary>
{{ class_table(classes[open_classes:], "The remaining classes") }}</details>{% endif %}
<p class="small muted">“Right when predicted” is the share of the model's predictions of a class
that match the label. “Ranking” is how often a row of the class gets a higher chance of it than
another row does: 1 is perfect, and 0.5 is guessing.</p></div>
{% if matrix %}<div id="confusion"><h3>All labels and predictions</h3>
<p>In this confusion matrix, a row's label is at the left, and the model's prediction is at the top.
The two agree along the diagonal.</p>{{ matrix }}</div>
{% else %}<p class="small muted">The count for every pair of classes is under
<code>confusion</code> in result.json.</p>{% endif %}"""

_CLASS_HEADER = ("Class", "Found (recall)", "Right when predicted (precision)", "Ranking (ROC-AUC)")

Matrix = NDArray[np.int64]
"""C × C numbers of rows, by label and then by prediction."""


class _Pair(NamedTuple):
    """How many rows with one label the model takes for another class, among all with that label."""

    label: str
    predicted: str
    rows: int
    label_rows: int


@dataclass(frozen=True)
class _ClassScores:
    """A class's row of the table.

    Attributes:
        name: The class.
        rows: The scored rows that have it as their label.
        found: Those of them for which the model predicts it.
        predicted: All scored rows for which the model predicts it.
        roc_auc: Against all other classes, if known.
        taken_for: The class that its rows are most often taken for, with their number, or "".
    """

    name: str
    rows: int
    found: int
    predicted: int
    roc_auc: float | None
    taken_for: str

    @property
    def recall(self) -> float:
        return self.found / max(self.rows, 1)

    @property
    def recall_words(self) -> str:
        return _whole_percent(self.recall)

    @property
    def found_words(self) -> str:
        low, high = share_interval(self.found, self.rows)
        return f"{self.found:,} of {self.rows:,} ({low:.0%} to {high:.0%})"

    @property
    def precision_words(self) -> str:
        return _whole_percent(self.found / self.predicted) if self.predicted else "–"

    @property
    def predicted_words(self) -> str:
        return f"{self.found:,} of {self.predicted:,}" if self.predicted else "never predicted"

    def sort_key(self) -> tuple[bool, float, float]:
        """Order classes by the top of their recall's interval, with untested ones last."""
        _, best_case = share_interval(self.found, self.rows)
        return not self.rows, best_case, self.recall


def class_section(result: dict[str, Any]) -> Section | None:
    """Return the section, from result.json. A run without scored rows has none."""
    if not result["confusion"]:
        return None
    names = result["classes"]
    confusion = np.array(result["confusion"], np.int64)
    errors = confusion - np.diag(confusion.diagonal())
    classes = _class_scores(result, confusion, errors)
    pairs = _commonest_pairs(errors, classes)
    row_count = scored_row_count(result)
    error_count = row_count - int(confusion.trace())
    matrix = None
    if len(names) <= MAX_COLUMNS:
        matrix = count_grid("Label", names, names, confusion, label="Confusion matrix")
    body = fragment(
        _TEMPLATE,
        error_count=error_count,
        scored_on=result["scored_on"],
        scored_rows=scored_rows_words(result),
        has_given_labels=has_given_labels(result),
        own_models_words=_own_models_words(result, 1 - error_count / row_count),
        pair_header=["Label", "Taken for", "Rows"],
        pairs=pairs,
        rest_words=_rest_words(errors, error_count),
        class_header=_CLASS_HEADER,
        classes=sorted(classes, key=_ClassScores.sort_key),
        open_classes=_OPEN_CLASSES,
        remaining=counted(len(names) - _OPEN_CLASSES, "class", "classes"),
        few_rows_words=_few_rows_words(classes, result["scored_on"]),
        matrix=matrix,
    )
    return Section("by-class", "Where the model goes wrong", body)


def _class_scores(result: dict[str, Any], confusion: Matrix, errors: Matrix) -> list[_ClassScores]:
    """Return each class's scores, in the order of the classes.

    ``by_class`` also counts the rows that the matrix lacks. The oldest results do not have it.
    """
    names = result["classes"]
    by_class = result.get("by_class") or [{}] * len(names)
    label_rows = confusion.sum(1).tolist()
    predictions = confusion.sum(0).tolist()
    classes = []
    for label, stored in enumerate(by_class):
        found = int(confusion[label, label])
        predicted = predictions[label]
        if stored.get("precision"):
            predicted = round(found / stored["precision"])
        rival = errors[label].argmax()
        taken_for = ""
        if len(names) > 2 and errors[label, rival]:
            taken_for = f"“{names[rival]}” ({counted(int(errors[label, rival]), 'row')})"
        rows = stored.get("rows", label_rows[label])
        roc_auc = stored.get("roc_auc")
        classes.append(_ClassScores(names[label], rows, found, predicted, roc_auc, taken_for))
    return classes


def _commonest_pairs(errors: Matrix, classes: list[_ClassScores]) -> list[_Pair]:
    """Return the pairs with the most errors. Of equal ones, that of the smaller class is first."""
    pairs = [
        _Pair(classes[label].name, classes[other].name, int(rows), classes[label].rows)
        for label, other, rows in zip(*errors.nonzero(), errors[errors > 0], strict=True)
    ]
    return sorted(pairs, key=lambda pair: (-pair.rows, pair.label_rows))[:_MAX_PAIRS]


def _rest_words(errors: Matrix, error_count: int) -> str:
    """Account for those of all ``error_count`` errors that `_commonest_pairs` does not list."""
    sentences = []
    unlisted = np.sort(errors[errors > 0])[:-_MAX_PAIRS]
    if unlisted.size:
        sentences.append(
            f"That leaves {counted(int(unlisted.sum()), 'error')} in "
            f"{counted(unlisted.size, 'other pair')}, none with more than {unlisted.max():,}."
        )
    outside = error_count - int(errors.sum())
    if outside:
        sentences.append(
            f"No pair holds the last {counted(outside, 'error')}, where the label is none of the "
            "model's classes, or there is no prediction."
        )
    return " ".join(sentences)


def _few_rows_words(classes: list[_ClassScores], scored_on: str) -> str:
    small_count = sum(each.rows < MIN_TEST_ROWS for each in classes)
    if not small_count:
        return ""
    if small_count == len(classes):
        subject = "Every class has"
    else:
        subject = counted(small_count, "class has", "classes have")
    return f" {subject} fewer than {MIN_TEST_ROWS} {scored_on} rows, and so may be placed by luck."


def _own_models_words(result: dict[str, Any], accuracy: float) -> str:
    """Say why the run's accuracy is not the saved model's ``accuracy``, if the two differ."""
    if "scored_rows" not in result or abs(result["accuracy"] - accuracy) < 1e-9:
        return ""
    return (
        "Each site trained a model of its own. This section is about the one that was saved, the "
        f"largest site's. The accuracy of {result['accuracy']:.1%} is the mean over all of them."
    )


def _whole_percent(share: float) -> str:
    """Format a share. Only all is 100%, and only none is 0%."""
    if 0 < share < 1:
        share = min(max(share, 0.01), 0.99)
    return f"{share:.0%}"
