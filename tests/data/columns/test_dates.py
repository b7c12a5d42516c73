"""Reading dates in their many written forms."""

import numpy as np
import pandas as pd
import pytest

from fedsift.data.columns.dates import as_days, is_order_open

DATES = pd.Series(pd.to_datetime(["2024-02-01", "2023-12-25"]))


@pytest.mark.parametrize(
    "form",
    [
        *("%Y-%m-%d", "%Y/%m/%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d.%m.%y", "%m/%d/%y"),
        *("%d %b %Y", "%B %d, %Y", "%d-%b-%y", "%Y-%m-%dT%H:%M:%SZ", "%m/%d/%Y %I:%M %p"),
    ],
)
def test_dates_read_alike_in_any_form(form):
    assert as_days(DATES.dt.strftime(form)).tolist() == as_days(DATES).tolist() == [19754, 19716]


def test_an_open_order_follows_the_hint():
    cells = pd.Series(["01/02/2024"])
    assert is_order_open(cells)
    assert (as_days(cells, day_first=True), as_days(cells, day_first=False)) == ([19754], [19724])


def test_other_text_is_no_date():
    assert np.isnan(as_days(pd.Series(["may", "1-2", "2024", "99/99/2024", "", None]))).all()
