"""What the text in a table's cell means: nothing, a number, or a name.

Each function takes a column's cells as a `pandas.Series`. Text can be read at three levels, each of
which disregards more than the one before:

    cell             as_written     as_names       as_categories
    " North  Sea"    "North Sea"    "North Sea"    "north sea"
    "1.0"            "1.0"          "1"            "1"
    "NA"             "NA"           ""             ""

`as_numbers` reads numbers as people write them. Where cells often repeat, only the distinct ones
are read, and `pandas.factorize` spreads the results over the rows.
"""

from contextlib import suppress

import numpy as np
import pandas as pd
import pyarrow as pa

from fedsift.core.arrays import Mask
from fedsift.data.array_types import Values

BAR = "|"
"""Stands between the items of a list in a cell, such as a set of candidates."""

MISSING = ("", "?", "-", "na", "n/a", "n.a.", "#n/a", "nan", "null", "<na>", "\\n")
"""The usual spellings of a missing value, in lower case."""

ERRORS = ("#div/0!", "#value!", "#ref!", "#num!", "#null!", "#name?")
"""What a spreadsheet shows for a formula that failed, in lower case."""

YES_NO = {
    **dict.fromkeys(["yes", "y", "true", "1"], "yes"),
    **dict.fromkeys(["no", "n", "false", "0"], "no"),
}
"""The meaning of each spelling of yes or no."""

_MISSING_NUMBER = (*MISSING, *ERRORS, ".", "--", "–", "—", "none")
_FULL_WIDTH_TO_ASCII = {wide: wide - 0xFEE0 for wide in range(0xFF01, 0xFF5F)}

# A number as a program writes it, such as -1.5e3.
_PLAIN_NUMBER = r"(?i)[+-]?(?:(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[+-]?[0-9]+)?|inf|infinity)"
_SPACES = "[ '’\u00a0\u202f]"  # and apostrophes, which also group digits
_GROUPING = f"(?:,|{_SPACES})"
# Grouped digits and perhaps a decimal point: 1,234.5 or 1'234, or the Indian 12,34,567.
_DECIMAL_POINT = rf"[+-]?[1-9]\d{{0,2}}(?:{_GROUPING}\d{{2,3}})*{_GROUPING}\d{{3}}(?:\.\d*)?"
# Perhaps grouped digits, and perhaps a decimal comma: 1.234,5 or 0,5.
_DECIMAL_COMMA = rf"[+-]?(?:[1-9]\d{{0,2}}(?:(?:\.|{_SPACES})\d{{3}})+|\d*)(?:,\d*)?(?:[eE].+)?"
# A number and its unit, which is captured: 3 kg or 5m².
_NUMBER_WITH_UNIT = r"^[-+\d., ]*\d ?([A-Za-zµ°][A-Za-zµ°/²³]*)$"
# Captures either a currency before a number, or a unit or currency after one.
_CURRENCY_OR_UNIT = r"^[-+(]*([$€£¥])|\d ?([A-Za-zµ°%$€£¥][A-Za-zµ°/²³]{0,7})$"
# As accountants write −5: (5) and 5-.
_ACCOUNTING_NEGATIVES = (r"^\((.+)\)$", r"^(.*\d)-$")


# Names


def folded(name: str) -> str:
    """Remove the differences of case, of letter width and of spacing."""
    return " ".join(name.translate(_FULL_WIDTH_TO_ASCII).casefold().split())


def tidy(cells: pd.Series) -> pd.Series:
    """Return the cells as text without stray spaces, and with ``1`` for ``1.0``."""
    return _trimmed(cells).str.replace(r"^([+-]?\d+)[.,]0+$", r"\1", regex=True)


def as_written(cells: pd.Series) -> pd.Series:
    """Return text as it was written, but for stray spaces, and numbers as `tidy` text."""
    codes, distinct = pd.factorize(cells)
    is_text = np.array([isinstance(value, str) for value in distinct], bool)
    values = pd.Series(distinct)
    text = _trimmed(values).where(is_text, tidy(values))
    return _spread(_without_formula_guard(text), codes, cells.index)


def as_names(cells: pd.Series) -> pd.Series:
    """Return the cells as `tidy` text, with ``""`` for a missing one."""
    codes, distinct = pd.factorize(cells)
    text = _without_formula_guard(tidy(pd.Series(distinct)))
    # "-" can be a name, as in "+" and "-". Only among numbers does it mean a missing value.
    is_missing = text.str.lower().isin(MISSING) & (text != "-")
    return _spread(text.mask(is_missing, ""), codes, cells.index)


def as_categories(cells: pd.Series) -> pd.Series:
    """Return the cells as `folded` names, with ``""`` for a missing one."""
    codes, distinct = pd.factorize(as_names(cells))
    categories = np.array([folded(name) for name in distinct], object)
    return pd.Series(categories[codes], dtype=object)


def _trimmed(cells: pd.Series) -> pd.Series:
    """Return the cells as text without invisible characters, and with single, plain spaces."""
    text = cells.astype("string").fillna("").str.normalize("NFC")
    text = text.str.replace("[\u200b\ufeff]", "", regex=True)
    return text.str.replace("[\\s\u00a0\u202f\u3000]+", " ", regex=True).str.strip()


def _without_formula_guard(text: pd.Series) -> pd.Series:
    """Remove the apostrophe that keeps a spreadsheet from running a name as a formula."""
    return text.str.replace(r"^'([-=+@'])", r"\1", regex=True)


def _spread(distinct: pd.Series, codes: np.ndarray, index: pd.Index) -> pd.Series:
    """Undo `pandas.factorize`. Its code for a null cell, -1, gets ``""``."""
    return pd.Series(np.append(distinct.to_numpy(object), "")[codes], index, object)


# Numbers


def as_numbers(cells: pd.Series, decimal_comma: bool = False) -> tuple[Values, Mask]:
    """Read n cells as numbers, which may have grouped digits, a currency or a common unit.

    The whole column is read with a decimal point or with a decimal comma, whichever fits more
    cells. Where both fit equally, ``decimal_comma`` decides.

    Returns:
        The n numbers, with NaN for a cell that holds no finite one, and a mask of the cells that
        hold text: neither a number nor a spelling of a missing value.
    """
    no_text = np.zeros(len(cells), bool)
    if pd.api.types.is_numeric_dtype(cells):
        return _finite(cells.to_numpy(dtype=np.float64, na_value=np.nan)), no_text
    cells = cells.astype("string").fillna("")
    if not decimal_comma:
        with suppress(pa.ArrowInvalid):  # the quick way, if every cell is a plain number
            return _finite(_cast(cells)), no_text

    codes, distinct = pd.factorize(cells)
    text = pd.Series(distinct).str.strip().str.replace("−", "-")
    is_filled = ~text.str.lower().isin(_MISSING_NUMBER).to_numpy(bool)
    values = _parse_plain(text)
    if decimal_comma or np.isnan(values[is_filled]).any():
        bare = _without_units(text.str.normalize("NFKC"))
        values = _parse_by_best_convention(bare, decimal_comma)
    is_text = is_filled & np.isnan(values)
    return _finite(values)[codes], is_text[codes]


def has_decimal_commas(cells: pd.Series) -> bool | None:
    """Say whether more of the cells can only have a decimal comma than only a decimal point.

    None means that no cell shows either, as 1,234 does not.
    """
    text = cells.astype("string").fillna("").str.strip()
    comma_count = _count_sure_decimals(text, ",")
    point_count = _count_sure_decimals(text, r"\.")
    if not (comma_count or point_count):
        return None
    return comma_count > point_count


def may_have_units(cells: pd.Series) -> bool:
    """Say, far sooner than `unit_of` would, whether the cells hold more than plain numbers."""
    if pd.api.types.is_numeric_dtype(cells):
        return False
    text = cells.astype("string")
    is_plain = text.str.fullmatch(_PLAIN_NUMBER).fillna(True)
    return bool(text[~is_plain].str.contains(r"\d|[$€£¥]").any())


def unit_of(cells: pd.Series) -> str:
    """Return the unit or currency that more than half of the filled cells have, or ``""``."""
    text = as_names(cells)
    text = text[text != ""]
    captured = text.str.extract(_CURRENCY_OR_UNIT)
    counts = captured[0].fillna(captured[1]).value_counts()
    if len(counts) and 2 * counts.iloc[0] > len(text):
        return str(counts.index[0])
    return ""


def _count_sure_decimals(text: pd.Series, mark: str) -> int:
    """Count the cells in which a mark cannot group digits: after 0, or not before three digits."""
    return int(text.str.fullmatch(rf"[+-]?(?:0{mark}\d+|\d+{mark}(?:\d\d?|\d{{4,}}))").sum())


def _without_units(text: pd.Series) -> pd.Series:
    """Remove currencies, per cent signs and a unit that cells share, and put each minus first."""
    bare = text.str.removeprefix("'")
    for negative in _ACCOUNTING_NEGATIVES:
        bare = bare.str.replace(negative, r"-\1", regex=True)
    bare = bare.str.replace(r"^(-?)[$€£¥]\s*|\s*[$€£¥%]$", r"\1", regex=True)

    with_unit = bare[bare.str.fullmatch(_NUMBER_WITH_UNIT)]
    units = with_unit.str.replace(_NUMBER_WITH_UNIT, r"\1", regex=True)
    if units.nunique() == 1 and len(units) > 1:
        bare = bare.str.removesuffix(units.iloc[0]).str.strip()
    return bare


def _parse_by_best_convention(text: pd.Series, prefer_comma: bool) -> Values:
    """Read all cells with a decimal point, and with a decimal comma. Keep what has fewer NaNs."""
    unspaced = text.str.replace(_SPACES, "", regex=True)

    point_text = unspaced.str.replace(",", "")
    by_point = _parse_plain(text.mask(text.str.fullmatch(_DECIMAL_POINT), point_text))

    comma_text = unspaced.str.replace(".", "").str.replace(",", ".")
    by_comma = _parse_plain(comma_text.where(text.str.fullmatch(_DECIMAL_COMMA), ""))

    point_failures = np.isnan(by_point).sum()
    comma_failures = np.isnan(by_comma).sum()
    if comma_failures < point_failures or (prefer_comma and comma_failures == point_failures):
        return by_comma
    return by_point


def _parse_plain(text: pd.Series) -> Values:
    return _cast(text.where(text.str.fullmatch(_PLAIN_NUMBER)))


def _cast(text: pd.Series) -> Values:
    return np.asarray(pa.array(text).cast(pa.float64()))


def _finite(values: Values) -> Values:
    return np.where(np.isfinite(values), values, np.nan)


# How cells are stored


def is_arrow_text(dtype: object) -> bool:
    """Say whether a dtype is that of text which Arrow stores."""
    return isinstance(dtype, pd.StringDtype) and dtype.storage == "pyarrow"


def in_one_piece(text: pd.Series) -> pd.Series:
    """Return Arrow's text with its chunks joined into a single array."""
    return pd.Series(pa.table({"": text}).combine_chunks()[""], text.index, text.dtype)


def first_value(cells: pd.Series) -> object:
    """Return the first cell that is not null, or None if all are."""
    is_filled = cells.notna().to_numpy()
    if not is_filled.any():
        return None
    return cells.iloc[is_filled.argmax()]


def is_nested(cells: pd.Series) -> bool:
    """Say whether the cells hold lists, records or bytes, rather than text or numbers."""
    nested_types = (bytes, dict, list, np.ndarray)
    return cells.dtype == object and isinstance(first_value(cells), nested_types)


def joined(cells: pd.Series) -> pd.Series:
    """Return the cells with each list as one text, with `BAR` between its items."""
    if cells.dtype != object:
        return cells
    list_types = (list, set, tuple, np.ndarray)
    text = [BAR.join(map(str, cell)) if isinstance(cell, list_types) else cell for cell in cells]
    return pd.Series(text, cells.index, object)
