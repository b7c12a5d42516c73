"""Read the decisions that a person wrote into audit files, and find each one's row."""

import glob
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from fedsift.config.schema import Config, DataSettings
from fedsift.core.decisions import DROPPED, UNSURE, Decisions
from fedsift.core.errors import InputError, nearest
from fedsift.core.evidence import NO_LABEL, Evidence, Labels
from fedsift.data.arrays import ArrayData
from fedsift.data.cells import Mask, Values, folded, names, numbers, spelled
from fedsift.data.dataset import TableSource
from fedsift.data.identity import Names
from fedsift.data.labels import given_names, label_key, read_evidence
from fedsift.data.paths import expand
from fedsift.data.reading import read_table
from fedsift.methods.sampling import sample_weights

TEXT_COLUMNS = "given", "suggested", "action", "decision", "file", "image", "id", "original", "site"
COLUMNS = (*TEXT_COLUMNS, "row", "confidence", "suspicion", "ask", "chance", "weight")

_KEY = "data.decisions"
_MEANINGS = {"keep": "given", "accept": "suggested", "relabel": "suggested", "fill": "suggested"}
NO_CLASS = {"unsure": UNSURE, "drop": DROPPED}
_MOVED = 0.02  # the share of other labels from which rows without an id are taken to have moved
_NEW_ROWS = 0.05  # the share of a site's rows for which a sample of the others may still stand


def table_decisions(
    cells: TableSource,
    ids: Names,
    sites: Names | None,
    file: ArrayData,
    config: Config,
    notes: list[str],
    required: bool,
) -> Decisions:
    """Return those of ``data.decisions``, for a table's rows."""
    table, source = cells.table, str(config.data.decisions)
    keys = pd.DataFrame({"row": table.rows, "id": ids})
    if len(table.parts) > 1:
        keys["file"] = table.files
    if cells.site_in_id:
        keys["site"] = sites
    if cells.image and table.names_images(cells.image) and table.cells(cells.image).is_unique:
        keys["image"] = table.cells(cells.image)
    reader = DecisionReader(keys, file.evidence, file.classes)
    for path in _audit_paths(source):
        listed = read_listed(path, file.classes, config.data.encoding)
        reader.add(listed, path, labels_as_listed=config.noise.kind == "none")
    found = reader.decisions
    if required and (found.answers == NO_LABEL).all():
        raise InputError(
            f"data.decisions: {source} holds no decision. Write keep, accept or a class into the "
            "column called decision, or use fedsift review."
        )
    changed = int((found.answers != file.given)[found.fixed].sum())
    notes.append(f"Decisions fix {found.fixed.sum():,} labels, and change {changed:,} of them.")
    if dropped := int(found.dropped.sum()):
        notes.append(f"Decisions drop {dropped:,} rows, from training, scores and corrected files.")
    if config.audit.all_rows:  # else an audit file need not list them all
        unlisted = pd.Series(~reader.listed).groupby(np.zeros(len(ids)) if sites is None else sites)
        if found.weights[stale := unlisted.transform("mean").to_numpy() > _NEW_ROWS].any():
            found.weights[stale] = 0
            notes.append(
                f"{(stale & ~reader.listed).sum():,} rows are in no audit file, so the decisions "
                "are no sample of their sites' rows. They teach, but measure no noise."
            )
    return found


def _audit_paths(source: str) -> list[Path]:
    """``source`` is a run's folder, a site's, a file or a glob."""
    if (folder := Path(source)).is_dir():
        inner = "sites/*/audit.csv" if (folder / "sites").is_dir() else "audit.csv"
        source = f"{glob.escape(source)}/{inner}"
    return expand([source], _KEY)


def read_listed(
    path: Path, classes: Sequence[str] = (), encoding: str | None = None
) -> pd.DataFrame:
    """Return an audit file's cells as tidy text, however a spreadsheet has saved it."""
    audit = read_table([str(path)], _KEY, ["decision"], [], data=DataSettings(encoding=encoding))
    present = {folded(column) for column in audit.columns} & {*COLUMNS}
    own = {audit.named(c, _KEY): c for c in ("row", "given", "suggested", "decision", *present)}
    rows = pd.DataFrame({own.get(c, c): names(audit.cells(c)) for c in audit.columns})
    spellings = {label_key(name): name for name in classes}  # such as NA or 250.00
    for column, name in own.items():
        if name in ("given", "suggested", "decision", "original"):
            known = spelled(audit.cells(column)).map(label_key).map(spellings)
            rows[name] = known.astype(object).where(known.notna(), rows[name])
    return rows


class DecisionReader:
    """Collects the decisions of several audit files on some rows.

    ``keys`` has those rows' ``row`` and ``id`` and, where they matter, ``file``, ``site`` and
    ``image``. ``evidence`` is theirs before any decision.
    """

    def __init__(self, keys: pd.DataFrame, evidence: Evidence, classes: list[str]) -> None:
        self._keys, self._classes = keys.astype(str).apply(names), classes
        self._numbers = {label_key(name): number for number, name in enumerate(classes)}
        self._labels = pd.Series(given_names(evidence, classes)).map(label_key).to_numpy()
        self.decisions = Decisions.none(evidence.copy())
        self.listed: Mask = np.zeros(len(keys), bool)  # the rows that some file has

    def add(self, rows: pd.DataFrame, path: Path, labels_as_listed: bool = True) -> None:
        """Without ``labels_as_listed``, a simulation has changed the labels that the file shows."""
        places, answered = self.places(rows, path), (rows["decision"] != "").to_numpy()
        self.listed[places[places >= 0]] = True
        words = rows["decision"].map(label_key)
        needless = words.str.strip("()").isin(NO_CLASS) & ~words.isin(self._numbers)
        answered = answered & ~(needless.to_numpy() & (places < 0))
        if (lost := answered & (places < 0)).any():
            raise InputError(f"{path}: {self._lost(rows[lost].iloc[0])}")
        own, decided, found = rows[answered], places[answered], self.decisions
        for row, place in zip(own.to_dict("records"), decided, strict=True):
            answer = self._answer(
                row, self._labels[place], where := f"{path}, for row {row['row']}"
            )
            if found.answers[place] not in (NO_LABEL, answer):
                raise InputError(f"{where}: another decision on that row differs.")
            found.answers[place] = answer
        if "id" not in rows and "image" not in rows and labels_as_listed:
            self._refuse_moved(rows[~answered], places[~answered], path)
        if "original" in own:  # the data itself may have been corrected since
            found.before[decided] = read_evidence(own["original"], self._classes)
        earlier, asks, chances = (numbers_in(rows, name) for name in ("weight", "ask", "chance"))
        found.weights[decided] = sample_weights(earlier, asks, chances, answered)[answered]

    def places(self, rows: pd.DataFrame, path: Path) -> Labels:
        """Return each listed row's place, or -1. An earlier release's files have no ``id``."""
        own, rows = self._keys, rows.copy()
        by = [next(name for name in ("id", "image", "row") if name in rows and name in own)]
        if "file" in own and "file" not in rows:
            raise InputError(f"{path} has no column 'file', but the data has several files.")
        by += [name for name in ("file", "site") if name in own and name in rows]
        own = own[by]
        if not (bare := own.assign(**{by[0]: own[by[0]].str.lstrip("0")})).duplicated().any():
            own, rows[by[0]] = bare, rows[by[0]].str.lstrip("0")  # as a spreadsheet saves 007
        if own.duplicated().any():
            raise InputError(f"{path} lacks a column that tells rows of one {by[0]} apart.")
        index = pd.MultiIndex.from_frame(own)
        return np.asarray(index.get_indexer(pd.MultiIndex.from_frame(rows[by])))

    def _answer(self, row: Mapping[Hashable, str], label: str, where: str) -> int:
        word = label_key(row["decision"])
        if word not in self._numbers and word in _MEANINGS:
            if (word := label_key(row[_MEANINGS[word]])) not in self._numbers:
                raise InputError(f"{where}: there is no single label to {row['decision']}.")
        elif word not in self._numbers and word.strip("()") not in NO_CLASS:
            known = [*self._classes, "keep", "accept", *NO_CLASS]
            raise InputError(
                f"{where}: the decision {row['decision']!r} is no class, nor keep, accept, unsure "
                f"or drop. {nearest(row['decision'], known)}"
            )
        given, was = label_key(row["given"]), row.get("original", row["given"])
        carried = "original" not in row and given == label_key(row["decision"])  # by a release
        if label not in (label_key(was), given, word) and not carried:
            raise InputError(
                f"{where}: the label was {was!r}, but the data now has {label!r}. "
                "Clear that decision, or audit the data again."
            )
        return self._numbers[word] if word in self._numbers else NO_CLASS[word.strip("()")]

    def _refuse_moved(self, rows: pd.DataFrame, places: Labels, path: Path) -> None:
        """Only the undecided rows' labels can show that row numbers no longer hold."""
        now = self._labels[places]
        same = (now == rows["given"].map(label_key)) | (now == rows["suggested"].map(label_key))
        if (places < 0).any() or (~same).sum() > _MOVED * len(rows):
            raise InputError(
                f"{path} names its rows only by number, and the data's rows have moved since. "
                "Put them back in the order in which they were audited."
            )

    def _lost(self, row: pd.Series) -> str:
        inside = f" in {row['file']}" if "file" in row else ""
        if "id" not in row:
            key = "image" if "image" in row else "row"
            return f"the data has no {key} {row[key]}{inside}."
        return (
            f"the data no longer has the decided row {row['id']!r}{inside}, which was row "
            f"{row['row']}. If it is gone, clear that decision. If its cells or the columns have "
            "changed, undo that, or leave a new column out with data.drop. Under data.id, they may."
        )


def numbers_in(rows: pd.DataFrame, name: str) -> Values:
    """Return a column of an audit file, with 0 for an empty cell."""
    return (
        np.nan_to_num(numbers(rows[name])[0]).clip(min=0) if name in rows else np.zeros(len(rows))
    )
