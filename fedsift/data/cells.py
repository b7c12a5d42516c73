"""What the text in a table's cell means: nothing, a number, or a name."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

MISSING = ("", "?", "-", "na", "n/a", "#n/a", "nan", "null")

_SPACES = "[ '’\u00a0\u202f]"
_DECIMAL_POINT = rf"[+-]?[1-9]\d{{0,2}}(?:(?:,|{_SPACES})\d{{3}})+(?:\.\d*)?"  # 1,234.5
_DECIMAL_COMMA = rf"[+-]?(?:[1-9]\d{{0,2}}(?:(?:\.|{_SPACES})\d{{3}})+|\d*)(?:,\d*)?(?:[eE].+)?"


def names(cells: pd.Series) -> pd.Series:
    """Return the cells as tidy text, with ``""`` for a missing one and ``1`` for ``1.0``."""
    codes, distinct = pd.factorize(cells)
    text = pd.Series([" ".join(str(value).split()) for value in distinct] + [""], dtype=object)
    text = text.str.normalize("NFC").str.replace(r"^([+-]?\d+)[.,]0+$", r"\1", regex=True)
    # "-" can be a name, as in "+" and "-"; only among numbers does it mean a missing value.
    text[text.str.lower().isin(MISSING) & (text != "-")] = ""
    return pd.Series(text.to_numpy()[codes], index=cells.index, dtype=object)


def categories(cells: pd.Series) -> pd.Series:
    """Return the cells as `names`, without the differences of case and of letter width."""
    return names(cells).str.normalize("NFKC").str.casefold()


def numbers(cells: pd.Series) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    """Return the cells as numbers, NaN where there is none, and mark the cells that hold text.

    The column is read with a decimal point or with a decimal comma, whichever fits more cells.
    """
    if pd.api.types.is_numeric_dtype(cells):
        values = cells.to_numpy(dtype=np.float64, na_value=np.nan)
        return np.where(np.isfinite(values), values, np.nan), np.zeros(len(cells), bool)
    text = cells.astype("string").fillna("").str.strip().str.replace("−", "-")
    filled = ~text.str.lower().isin(MISSING).to_numpy(bool)
    values = _parse(text)
    if np.isnan(values[filled]).any():
        bare = text.str.normalize("NFKC").str.replace(r"^[$€£]\s*|\s*[$€£%]$", "", regex=True)
        ungrouped = bare.str.replace(_SPACES, "", regex=True)
        point = bare.mask(bare.str.fullmatch(_DECIMAL_POINT), ungrouped.str.replace(",", ""))
        comma = ungrouped.str.replace(".", "").str.replace(",", ".")
        readings = _parse(point), _parse(comma.where(bare.str.fullmatch(_DECIMAL_COMMA), ""))
        values = min(readings, key=lambda reading: int(np.isnan(reading).sum()))
    return np.where(np.isfinite(values), values, np.nan), filled & np.isnan(values)


def _parse(text: pd.Series) -> NDArray[np.float64]:
    return np.asarray(pd.to_numeric(text, errors="coerce").to_numpy(np.float64, na_value=np.nan))
