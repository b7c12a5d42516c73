"""A run's pages begin with what to do next."""

from pathlib import Path

import pytest

from fedsift.reports.next_steps import next_steps
from fedsift.reports.noise_wording import is_clean

pytestmark = pytest.mark.slow


def page(result, site):
    return Path(result["out"], "sites", site, "audit.html").read_text()


def test_pages_lead_with_what_to_do_and_a_clean_site_is_told_so(audit, flipped):
    result = audit(flipped[0], label="label", site="site", rounds=10)
    clean = result["sites"][0]
    assert ("labels look clean" in page(result, "a")) == is_clean(clean, clean["noise"])
    assert "labels look clean" not in page(result, "c")
    assert "flagged labels" in page(result, "c")
    first = next(next_steps(result, "my run"))
    assert first.endswith(". Run: fedsift review 'my run'")
    report = Path(result["out"], "report.html").read_text()
    assert (
        report.index("flagged labels") < report.index("Test accuracy") < report.index("precision")
    )
    assert "share that came true" in report
