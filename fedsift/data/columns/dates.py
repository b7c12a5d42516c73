"""Dates and times, as people write them."""

import warnings

import numpy as np
import pandas as pd

from fedsift.data.cells import Values, tidy

_TIME = r"(?:[ T,]+(\d{1,2}[:.]\d\d.*))?$"
_YEAR_FIRST = rf"^(\d{{4}})[-/.](\d\d?)[-/.](\d\d?){_TIME}"
_YEAR_LAST = rf"^(\d\d?)[-/.](\d\d?)[-/.](\d{{4}}|\d\d){_TIME}"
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
    return _are_dates(tidy(cells)).astype(bool)


def _are_dates(text: pd.Series) -> pd.Series:
    return text.str.fullmatch(f"{_YEAR_FIRST}|{_YEAR_LAST}") | text.str.fullmatch(_SPELLED)


def days(cells: pd.Series, day_first: bool = False) -> Values:
    """Return days since 1970, or NaN. ``day_first`` counts only if the cells leave it open."""
    codes, distinct = pd.factorize(cells.astype("string").fillna(""))
    text = tidy(pd.Series(distinct))
    if not (dated := _are_dates(text)).any():
        return np.full(len(cells), np.nan)
    order = day_order(text)
    day_first = order > 0 if order else day_first
    iso = text.str.replace(_YEAR_FIRST, r"\1-\2-\3 \4", regex=True)
    long_year = _YEAR_LAST.replace(r"|\d\d)", ")")
    iso = iso.str.replace(long_year, r"\3-\2-\1 \4" if day_first else r"\3-\1-\2 \4", regex=True)
    values = _days(iso.str.strip().where(dated), format="ISO8601")
    if (rest := dated.to_numpy(bool) & np.isnan(values)).any():  # one at a time, which is slow
        with warnings.catch_warnings(action="ignore"):
            for shaped, flag in ((True, False), (False, day_first)):
                chosen = rest & (iso.str.fullmatch(_YEAR_FIRST).to_numpy(bool) == shaped)
                values[chosen] = _days(iso[chosen], format="mixed", dayfirst=flag)
    return np.asarray(values[codes])


def _days(text: pd.Series, **options: object) -> Values:
    moments = pd.to_datetime(text, errors="coerce", utc=True, **options)
    since = moments.dt.tz_localize(None).to_numpy("datetime64[s]") - np.datetime64(0, "s")
    return np.asarray(since / np.timedelta64(1, "D"))
