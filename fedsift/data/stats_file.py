"""Read the files of Stata, SPSS and SAS."""

from pathlib import Path

import pandas as pd

from fedsift.core.errors import InputError
from fedsift.data.paths import STATS, check_cells


def read_stats(path: Path, encoding: str | None) -> pd.DataFrame:
    """A code that has a value label is read as that label, and every kind of missing as missing."""
    import pyreadstat

    read = getattr(pyreadstat, f"read_{(kind := STATS[path.suffix.lower()])}")
    options = {} if kind == "por" else {"encoding": encoding}
    try:
        _, about = read(str(path), metadataonly=True, **options)
        check_cells(about.number_rows or 0, about.number_columns, path)
        frame, about = read(str(path), **options)
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError, UnicodeError) as error:
        raise InputError(
            f"{path}: not readable as a {path.suffix} file ({error}). If its text is the cause, "
            "set data.encoding."
        ) from None
    return pyreadstat.set_value_labels(frame, about, formats_as_category=False)
