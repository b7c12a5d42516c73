"""audit.csv: a site's rows, most suspect first."""

import re
from pathlib import Path

import numpy as np
import pandas as pd

from fedsift.data.evidence import is_informative
from fedsift.data.site_data import SiteData
from fedsift.methods.audit import Verdicts
from fedsift.store.files import write_atomically


def as_text(name: str) -> str:
    """Keep a spreadsheet from running a name as a formula. A number such as -1 is left alone."""
    formula = name.startswith(("=", "+", "-", "@")) and not re.fullmatch(r"[+-][\d.]*", name)
    return f"'{name}" if formula or name.startswith("'") else name


def write_audit(path: Path, site: SiteData, classes: list[str], verdicts: Verdicts) -> None:
    names = np.array(classes, dtype=object)
    sets, which = np.unique(site.evidence, axis=0, return_inverse=True)
    given = [as_text("|".join(names[held])) for held in sets & is_informative(sets)[:, None]]
    table = pd.DataFrame(
        {
            "row": site.rows,
            "given": np.array(given, dtype=object)[which.ravel()],
            "suggested": [as_text(name) for name in names[verdicts.suggested]],
            "confidence": verdicts.confidence,
            "suspicion": verdicts.suspicion,
            "action": verdicts.action,
        }
    )
    if site.files is not None:
        table["file"] = [as_text(file) for file in site.files.tolist()]
    table = table.sort_values("suspicion", ascending=False, kind="stable")
    write_atomically(path, table.to_csv(index=False, float_format="%.6g", lineterminator="\n"))


def read_audit(path: Path, classes: list[str]) -> pd.DataFrame:
    """Read the file back, with ``suggested`` as class numbers."""
    text = dict.fromkeys(["given", "suggested", "file"], str)
    table = pd.read_csv(path, dtype=text, keep_default_na=False)
    table["suggested"] = (
        table["suggested"]
        .str.removeprefix("'")
        .map({name: number for number, name in enumerate(classes)})
    )
    if "file" in table:
        table["file"] = table["file"].str.removeprefix("'")
    return table
