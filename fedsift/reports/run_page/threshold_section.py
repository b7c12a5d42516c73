"""The report's section on choosing a threshold for the rarer of two classes."""

from typing import Any

from fedsift.core.errors import counted
from fedsift.reports.commands import NEW_ROWS, Commands
from fedsift.reports.markup.html import Section, fragment
from fedsift.reports.wording.scored_rows import has_given_labels, scored_rows_words

_EXAMPLE_RECALL = 0.8  # the example takes the highest threshold that finds this share

_TEMPLATE = """<style>
#thresholds small { display: block; font-size: .8rem; color: var(--muted) }
#thresholds tbody :is(th, td) { vertical-align: top; min-width: 0 }
#thresholds thead th { max-width: 8rem }
#thresholds .example > * { background: var(--accent-soft) }
@media (max-width: 480px) {
  #thresholds :is(th, td) { padding-inline: .2rem }
  #thresholds thead th, #thresholds small { font-size: .75rem }
}
</style>
<p>The model predicts “{{ name }}” if it gives that a chance above 0.5. You can choose another
threshold. A lower one misses fewer such rows, and raises more false alarms.
{{ scored_rows }} {{ class_rows }} that label.</p>
{% if has_given_labels %}
<p class="callout warn"><strong>Wrong labels usually make “found” too low.</strong> A row that is
labelled “{{ name }}” by mistake counts as missed when the model is right about it. Likewise, a row
that lacks that label by mistake counts as a false alarm.
Only mistakes that the model has learned work the other way, and make it look too good.</p>
{% if has_estimate %}
<p>The last column uses no label. It is the share that the model expects to find, by its own
chances. That is rough, but usually nearer the truth if many labels are wrong.</p>
{% else %}<p>This run has no better estimate.</p>{% endif %}
{% endif %}
{% call table("numbers", header, "Thresholds") %}{% for point in points %}
<tr{% if point is sameas example %} class="example"{% endif %}>
<th scope="row">{{ point.threshold }}</th>
<td>{{ point.found|grouped }}<small>{{ point.recall|percent }}</small></td>
<td>{{ point.missed|grouped }}</td>
<td>{{ "some" if point.false_alarms is none else point.false_alarms|grouped }}
{%- if point.precision is not none %}<small>{{ point.precision|percent }} right</small>{% endif -%}
</td>
{% if has_estimate %}<td>{{ "%.0f%%" % (100 * point.expected_recall) }}</td>{% endif %}</tr>
{% endfor %}{% endcall %}
<p class="small muted">Under “found” is its share of the rows with that label (recall). Under “false
alarms” is the share of all alarms that are right (precision).</p>
{% if can_predict %}
<p>For example, {{ example.threshold }} finds {{ example.found|grouped }} and misses
{{ example.missed|grouped }}. This command uses it. Put your own file in place of {{ new_rows }}.
{{ commands.where }}</p>
{{ command(commands.predict(threshold=(name, example.threshold))) }}{% endif %}"""


def threshold_section(result: dict[str, Any], commands: Commands) -> Section | None:
    """Return the section, from result.json. Only a model of two classes has one."""
    if not result.get("thresholds"):
        return None
    name = result["calibration"]["class"]
    class_rows = result["by_class"][result["classes"].index(name)]["rows"]
    points = [_point(stored, class_rows) for stored in result["thresholds"]]
    finding_enough = [point for point in points if point["recall"] >= _EXAMPLE_RECALL]
    has_estimate = has_given_labels(result) and points[0].get("expected_recall") is not None
    header = ["Threshold", "Found", "Missed", "False alarms"]
    if has_estimate:
        header.append("Expected to find")
    body = fragment(
        _TEMPLATE,
        name=name,
        scored_rows=scored_rows_words(result),
        class_rows=f"Of those, {counted(class_rows, 'has', 'have')}",
        has_given_labels=has_given_labels(result),
        has_estimate=has_estimate,
        header=header,
        points=points,
        example=finding_enough[-1] if finding_enough else points[0],
        can_predict=result.get("reviewable") and result.get("model_learned") is not False,
        new_rows=NEW_ROWS,
        commands=commands,
    )
    return Section("thresholds", "Missed rows or false alarms: choosing a threshold", body)


def _point(stored: dict[str, Any], class_rows: int) -> dict[str, Any]:
    """Return an entry of ``thresholds`` for the page, with a threshold that is short to type.

    An earlier release's entry has only shares, from which the counts follow. Where nothing is
    found, its false alarms cannot be told, and are None.
    """
    point = stored | {"threshold": round(stored["threshold"], 3)}
    if "found" in point:
        return point
    found = round(point["recall"] * class_rows)
    false_alarms: int | None = None
    if point["precision"] is None:
        false_alarms = 0
    elif found:
        false_alarms = round(found / point["precision"]) - found
    return point | {"found": found, "missed": class_rows - found, "false_alarms": false_alarms}
