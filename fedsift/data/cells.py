"""What the text in a table's cell means: nothing, a number, or a name."""

from contextlib import suppress

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

Values = NDArray[np.float64]
Mask = NDArray[np.bool_]

BAR = "|"  # between the items of a list in a cell, such as a set of candidates
MISSING = ("", "?", "-", "na", "n/a", "n.a.", "#n/a", "nan", "null", "<na>", "\\n")
ERRORS = ("#div/0!", "#value!", "#ref!", "#num!", "#null!", "#name?")  # a spreadsheet's
YES_NO = dict.fromkeys(["yes", "y", "true", "1"], "yes") | dict.fromkeys(
    ["no", "n", "false", "0"], "no"
)
_NO_NUMBER = (*MISSING, *ERRORS, ".", "--", "–", "—", "none")

_PLAIN = r"(?i)[+-]?(?:(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[+-]?[0-9]+)?|inf|infinity)"
_SPACES = "[ '’\u00a0\u202f]"
_GROUPING = f"(?:,|{_SPACES})"
_DECIMAL_POINT = rf"[+-]?[1-9]\d{{0,2}}(?:{_GROUPING}\d{{2,3}})*{_GROUPING}\d{{3}}(?:\.\d*)?"
_DECIMAL_COMMA = rf"[+-]?(?:[1-9]\d{{0,2}}(?:(?:\.|{_SPACES})\d{{3}})+|\d*)(?:,\d*)?(?:[eE].+)?"
_UNIT = r"^[-+\d., ]*\d ?([A-Za-zµ°][A-Za-zµ°/²³]*)$"
_NARROW = {wide: wide - 0xFEE0 for wide in range(0xFF01, 0xFF5F)}


def folded(name: str) -> str:
    """Remove the differences of case, of letter width and of spacing."""
    return " ".join(name.translate(_NARROW).casefold().split())


def tidy(cells: pd.Series) -> pd.Series:
    """Return the cells as text without stray spaces, and with ``1`` for ``1.0``."""
    return _trimmed(cells).str.replace(r"^([+-]?\d+)[.,]0+$", r"\1", regex=True)


def _trimmed(cells: pd.Series) -> pd.Series:
    text = cells.astype("string").fillna("").str.normalize("NFC")
    text = text.str.replace("[\u200b\ufeff]", "", regex=True)
    return text.str.replace("[\\s\u00a0\u202f\u3000]+", " ", regex=True).str.strip()


def _unguarded(text: pd.Series) -> pd.Series:
    """Remove the apostrophe that keeps a spreadsheet from running a name as a formula."""
    return text.str.replace(r"^'([-=+@'])", r"\1", regex=True)


def as_written(cells: pd.Series) -> pd.Series:
    """Return text as it was written, but for stray spaces, and numbers as `tidy` text."""
    codes, distinct = pd.factorize(cells)
    written, values = np.array([isinstance(v, str) for v in distinct], bool), pd.Series(distinct)
    text = _unguarded(_trimmed(values).where(written, tidy(values)))
    return pd.Series(np.append(text.to_numpy(object), "")[codes], cells.index, object)


def as_names(cells: pd.Series) -> pd.Series:
    """Return the cells as `tidy` text, with ``""`` for a missing one."""
    codes, distinct = pd.factorize(cells)
    text = _unguarded(tidy(pd.Series(distinct)))
    # "-" can be a name, as in "+" and "-"; only among numbers does it mean a missing value.
    text = text.mask(text.str.lower().isin(MISSING) & (text != "-"), "")
    return pd.Series(np.append(text.to_numpy(object), "")[codes], cells.index, object)


def as_categories(cells: pd.Series) -> pd.Series:
    """Return the cells as `folded` names."""
    codes, distinct = pd.factorize(as_names(cells))
    return pd.Series(np.array([folded(name) for name in distinct], object)[codes], dtype=object)


def is_arrow_text(kind: object) -> bool:
    return isinstance(kind, pd.StringDtype) and kind.storage == "pyarrow"


def in_one_piece(text: pd.Series) -> pd.Series:
    """Return Arrow's text in a single array."""
    return pd.Series(pa.table({"": text}).combine_chunks()[""], text.index, text.dtype)


def first_value(cells: pd.Series) -> object:
    filled = cells.notna().to_numpy()
    return cells.iloc[filled.argmax()] if filled.any() else None


def is_nested(cells: pd.Series) -> bool:
    """Say whether the cells hold lists, records or bytes, rather than text or numbers."""
    nested = bytes, dict, list, np.ndarray
    return cells.dtype == object and isinstance(first_value(cells), nested)


def joined(cells: pd.Series) -> pd.Series:
    """Return the cells with each list as one text."""
    if cells.dtype != object:
        return cells
    lists = list, set, tuple, np.ndarray
    text = [BAR.join(map(str, cell)) if isinstance(cell, lists) else cell for cell in cells]
    return pd.Series(text, cells.index, object)


def as_numbers(cells: pd.Series, comma: bool = False) -> tuple[Values, Mask]:
    """Return the cells as numbers, NaN where there is none, and mark the cells that hold text.

    The column is read with a decimal point or with a decimal comma, whichever fits more cells.
    Where both fit, ``comma`` decides.
    """
    no_text = np.zeros(len(cells), bool)
    if pd.api.types.is_numeric_dtype(cells):
        return _finite(cells.to_numpy(dtype=np.float64, na_value=np.nan)), no_text
    cells = cells.astype("string").fillna("")
    if not comma:
        with suppress(pa.ArrowInvalid):
            return _finite(_cast(cells)), no_text
    codes, distinct = pd.factorize(cells)
    text = pd.Series(distinct).str.strip().str.replace("−", "-")
    filled = ~text.str.lower().isin(_NO_NUMBER).to_numpy(bool)
    values = _parse(text)
    if comma or np.isnan(values[filled]).any():
        readings = _readings(text.str.normalize("NFKC"))
        values = min(readings[:: -1 if comma else 1], key=lambda r: int(np.isnan(r).sum()))
    return _finite(values)[codes], (filled & np.isnan(values))[codes]


def has_decimal_commas(cells: pd.Series) -> bool | None:
    """Say whether more of the cells can only have a decimal comma than only a decimal point.

    None means that no cell shows either.
    """
    text = cells.astype("string").fillna("").str.strip()
    comma, point = (
        text.str.fullmatch(rf"[+-]?(?:0{mark}\d+|\d+{mark}(?:\d\d?|\d{{4,}}))").sum()
        for mark in (",", r"\.")
    )
    return bool(comma > point) if comma or point else None


def may_have_units(cells: pd.Series) -> bool:
    """Say, far sooner than `unit_of` would, whether the cells hold more than plain numbers."""
    if pd.api.types.is_numeric_dtype(cells):
        return False
    text = cells.astype("string")
    return bool(text[~text.str.fullmatch(_PLAIN).fillna(True)].str.contains(r"\d|[$€£¥]").any())


def unit_of(cells: pd.Series) -> str:
    """Return the unit or currency that most of the cells have, if any."""
    text = as_names(cells)
    text = text[text != ""]
    units = text.str.extract(r"^[-+(]*([$€£¥])|\d ?([A-Za-zµ°%$€£¥][A-Za-zµ°/²³]{0,7})$")
    counts = units[0].fillna(units[1]).value_counts()
    return str(counts.index[0]) if len(counts) and 2 * counts.iloc[0] > len(text) else ""


def _readings(text: pd.Series) -> tuple[Values, Values]:
    """Read numbers with signs of currency, units and grouped digits: by point, then by comma."""
    bare = text.str.removeprefix("'")
    for negative in (r"^\((.+)\)$", r"^(.*\d)-$"):  # as accountants write them
        bare = bare.str.replace(negative, r"-\1", regex=True)
    bare = bare.str.replace(r"^(-?)[$€£¥]\s*|\s*[$€£¥%]$", r"\1", regex=True)
    units = bare[bare.str.fullmatch(_UNIT)].str.replace(_UNIT, r"\1", regex=True)
    if units.nunique() == 1 and len(units) > 1:
        bare = bare.str.removesuffix(units.iloc[0]).str.strip()
    ungrouped = bare.str.replace(_SPACES, "", regex=True)
    point = bare.mask(bare.str.fullmatch(_DECIMAL_POINT), ungrouped.str.replace(",", ""))
    comma = ungrouped.str.replace(".", "").str.replace(",", ".")
    return _parse(point), _parse(comma.where(bare.str.fullmatch(_DECIMAL_COMMA), ""))


def _parse(text: pd.Series) -> Values:
    return _cast(text.where(text.str.fullmatch(_PLAIN)))


def _cast(text: pd.Series) -> Values:
    return np.asarray(pa.array(text).cast(pa.float64()))


def _finite(values: Values) -> Values:
    return np.where(np.isfinite(values), values, np.nan)
