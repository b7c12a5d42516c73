"""Read dates and times, as people write them."""

import warnings

import numpy as np
import pandas as pd

from fedsift.data.array_types import Values
from fedsift.data.cells import tidy

_TIME = r"(?:[ T,]+(\d{1,2}[:.]\d\d.*))?$"
_YEAR_FIRST = rf"^(\d{{4}})[-/.](\d\d?)[-/.](\d\d?){_TIME}"
_YEAR_LAST = rf"^(\d\d?)[-/.](\d\d?)[-/.](\d{{4}}|\d\d){_TIME}"
_LONG_YEAR_LAST = rf"^(\d\d?)[-/.](\d\d?)[-/.](\d{{4}}){_TIME}"
_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\\.?"
_DAY = r"\d\d?(?:st|nd|rd|th)?"
_SPELLED = rf"(?i)^(?:[a-z]+, )?(?:{_DAY}[-. ]+{_MONTH}|{_MONTH} {_DAY})[-, ]+\d\d(?:\d\d)?{_TIME}"


def day_order(cells: pd.Series) -> int:
    """Return how many more dates must have the day first than must have the month first."""
    text = tidy(cells)
    text = text[text.str.fullmatch(_YEAR_LAST)]
    first = text.str.replace(_YEAR_LAST, r"\1", regex=True).astype(int)
    second = text.str.replace(_YEAR_LAST, r"\2", regex=True).astype(int)
    dotted = text.str.match(r"\d\d?\.")  # nobody puts the month first with dots
    return int(((first > 12) | dotted).sum() - (second > 12).sum())


def is_order_open(cells: pd.Series) -> bool:
    """Say whether the cells hold dates such as 01/02/2024, and nothing shows their order."""
    return bool(tidy(cells).str.fullmatch(_YEAR_LAST).any()) and not day_order(cells)


def look_like_dates(cells: pd.Series) -> pd.Series:
    """Mark the cells that have the form of a date, be it a valid one or not."""
    return _are_dates(tidy(cells)).astype(bool)


def _are_dates(text: pd.Series) -> pd.Series:
    return text.str.fullmatch(f"{_YEAR_FIRST}|{_YEAR_LAST}") | text.str.fullmatch(_SPELLED)


def as_days(cells: pd.Series, day_first: bool = False) -> Values:
    """Return days since_1970 1970, or NaN. ``day_first`` counts only if the cells leave it open."""
    codes, distinct = pd.factorize(cells.astype("string").fillna(""))
    text = tidy(pd.Series(distinct))
    is_date = _are_dates(text)
    if not is_date.any():
        return np.full(len(cells), np.nan)
    order = day_order(text)
    if order:
        day_first = order > 0

    iso = text.str.replace(_YEAR_FIRST, r"\1-\2-\3 \4", regex=True)
    year_month_day = r"\3-\2-\1 \4" if day_first else r"\3-\1-\2 \4"
    iso = iso.str.replace(_LONG_YEAR_LAST, year_month_day, regex=True)
    days = _parse(iso.str.strip().where(is_date), format="ISO8601")

    unparsed = is_date.to_numpy(bool) & np.isnan(days)
    if unparsed.any():  # pandas parses these one at a time, which is slow
        has_year_first = iso.str.fullmatch(_YEAR_FIRST).to_numpy(bool)
        year_first = unparsed & has_year_first
        year_last = unparsed & ~has_year_first
        with warnings.catch_warnings(action="ignore"):
            days[year_first] = _parse(iso[year_first], format="mixed", dayfirst=False)
            days[year_last] = _parse(iso[year_last], format="mixed", dayfirst=day_first)
    return np.asarray(days[codes])


def _parse(text: pd.Series, **options: object) -> Values:
    times = pd.to_datetime(text, errors="coerce", utc=True, **options)
    since_1970 = times.dt.tz_localize(None).to_numpy("datetime64[s]") - np.datetime64(0, "s")
    return np.asarray(since_1970 / np.timedelta64(1, "D"))
