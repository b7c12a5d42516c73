"""audit.csv: a site's rows, most suspect first."""

from pathlib import Path

import numpy as np
import pandas as pd

from fedsift.data.labels import given_names
from fedsift.data.site_data import SiteData
from fedsift.methods.audit import Verdicts
from fedsift.store.csv_text import to_csv
from fedsift.store.files import write_atomically


def write_audit(path: Path, site: SiteData, classes: list[str], verdicts: Verdicts) -> None:
    given = given_names(site.evidence, classes)
    columns: dict[str, object] = {"row": site.rows, "given": given}
    columns["suggested"] = np.array(classes, dtype=object)[verdicts.suggested]
    columns["confidence"] = np.char.mod("%.6g", verdicts.confidence)
    columns["suspicion"] = np.char.mod("%.6g", verdicts.suspicion)
    columns["action"] = verdicts.action
    if site.sheet:
        columns["decision"] = "" if site.fixed is None else np.where(site.fixed, given, "")
    if site.files is not None:
        columns["file"] = site.files
    if site.sheet and site.sheet.paths:
        columns["image"] = site.sheet.take(np.arange(len(given)))[site.sheet.image].to_pylist()
    order = np.argsort(-verdicts.suspicion, kind="stable")
    write_atomically(path, to_csv(pd.DataFrame(columns).iloc[order]))


def read_audit(path: Path) -> pd.DataFrame:
    """Read the file back, with names as the user wrote them."""
    text = dict.fromkeys(["given", "suggested", "action", "decision", "file", "image"], str)
    table = pd.read_csv(path, dtype=text, keep_default_na=False)
    return table.assign(**{n: table[n].str.removeprefix("'") for n in text if n in table})
