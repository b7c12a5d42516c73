"""The axes and the SVG of the reports' line charts."""

import math
from xml.etree import ElementTree

import pytest

from fedsift.reports.line_charts import Axis, curves_svg

SVG = "{http://www.w3.org/2000/svg}"


@pytest.mark.parametrize(
    "values", [[0.0, 0.0], [0.97, 0.97], [1, 40], [3], [-2e-9, 5e-9], [1e20, 3e20], [0.1, 0.1001]]
)
def test_an_axis_holds_its_values_and_has_distinct_ticks(values):
    axis = Axis.around(values, 10, 110)
    places, texts = zip(*axis.ticks(), strict=True)
    assert all(10 <= place <= 110 for place in [*places, *map(axis.at, values)])
    assert len(set(texts)) == len(texts) <= 8
    assert [axis.at(float(text)) for text in texts] == pytest.approx(places, abs=0.2)


def test_a_title_stays_text_and_only_finite_values_are_drawn():
    drawn = ElementTree.fromstring(curves_svg({"<b>&": {1: 0.5, 2: math.nan, 3: 0.7}}))
    assert "<b>&" in [text.text for text in drawn.iter(f"{SVG}text")]
    first, last = (float(mark.get("cy")) for mark in drawn.iter(f"{SVG}circle"))
    assert last < first
    assert curves_svg({"loss": {1: math.inf}}) is None
