"""Turn the cells of audit files into decisions on rows.

There is one rule: a decision is applied to its row, or the files are refused.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from fedsift.auditing.stages.sampling import sample_weights
from fedsift.core.decisions import DROPPED, UNSURE, Decisions
from fedsift.core.errors import InputError, nearest
from fedsift.core.evidence import NO_LABEL, Evidence, Labels
from fedsift.data.array_types import Mask
from fedsift.data.decisions.audit_cells import DECISION_WORDS, SavedAudit, is_decided, numbers_in
from fedsift.data.decisions.row_matching import (
    AMBIGUOUS,
    NOT_FOUND,
    Twin,
    find_places,
    follow_twins,
)
from fedsift.data.decisions.spreadsheets import Spellings
from fedsift.data.identity import without_twin_number
from fedsift.data.labels.coding import given_names, label_key, read_evidence

NO_CLASS = {"unsure": UNSURE, "drop": DROPPED}

# Rows without an id are taken to be reordered if more of the undecided ones have another label.
_MAX_CHANGED_SHARE = 0.02

Line = Any
"""A row of `DecisionReader.lines`, as a named tuple."""


class DecisionReader:
    """Reads the decisions of some audits, and finds each one's row.

    Args:
        audits: For each audit, its saved copies. The first of them gives the review queue.
        keys: The rows of the data, as `row_matching` describes them.
        evidence: n × C, their labels before any decision.
        classes: The names of the C classes.
        labels_as_listed: False if a simulation has changed the labels that the files show.

    Attributes:
        lines: The lines of all files, each with its ``path``, the number of its ``audit``, and the
            ``place`` that its keys name.
        decisions: Those on the n rows.

    Raises:
        InputError: A decision has no clear meaning, has no row, or differs from another.
    """

    def __init__(
        self,
        audits: Sequence[Sequence[SavedAudit]],
        keys: pd.DataFrame,
        evidence: Evidence,
        classes: list[str],
        labels_as_listed: bool = True,
    ) -> None:
        self._keys = keys.reset_index(drop=True)
        self._classes = classes
        self._numbers = {name: number for number, name in enumerate(classes)}
        self._spellings = Spellings(classes, label_key)
        self._labels = given_names(evidence, classes)

        tables = [
            self._lines_of(saved, number, labels_as_listed)
            for number, copies in enumerate(audits)
            for saved in copies
        ]
        self.lines = pd.concat(tables, ignore_index=True)
        self._follow_resaved_ids([saved for copies in audits for saved in copies])
        decided = self.lines[self.lines["decided"]]
        decided = decided.assign(answer=[self._answer(line) for line in decided.itertuples()])
        self._refuse_lost(decided)
        decided = decided[decided["place"] >= 0]
        self._refuse_conflicts(decided)
        places_now = self._places_now(decided)
        self._check_labels(decided, places_now)

        self.decisions = Decisions.none(evidence.copy())
        self.decisions.answers[places_now[decided["place"]]] = decided["answer"]
        self._set_original_labels(decided, places_now)
        self._set_sample_weights(places_now)

    @property
    def listed(self) -> Mask:
        """Mark the rows that some file has a line for."""
        return np.isin(np.arange(len(self._keys)), self.lines["place"])

    def class_name(self, cell: str) -> str:
        """Return the class that a cell names, or the cell if it names none or several."""
        meanings = self._spellings.meanings(cell)
        return meanings[0] if len(meanings) == 1 else cell

    def _lines_of(self, saved: SavedAudit, audit: int, labels_as_listed: bool) -> pd.DataFrame:
        """Give a file's lines the same columns, whichever release or person wrote it."""
        cells = saved.cells
        if "decision" not in cells:
            raise InputError(f"data.decisions: {saved.path} has no column 'decision'.")
        lines = cells[["row", "given", "suggested", "decision"]].assign(
            original=cells.get("original", cells["given"]),
            has_original="original" in cells,
            id=cells.get("id", ""),
            file=cells.get("file", ""),
            image=cells.get("image", ""),
            decided=is_decided(cells, self._classes),
            **{name: numbers_in(cells, name) for name in ("ask", "chance", "weight")},
            place=find_places(saved, self._keys),
            path=str(saved.path),
            audit=audit,
        )
        goes_by_number = not {"id_hash", "id", "image"} & set(cells)
        if goes_by_number and labels_as_listed:
            self._refuse_moved(lines[~lines["decided"]])
        return lines

    def _follow_resaved_ids(self, files: list[SavedAudit]) -> None:
        """Find the rows whose ids a spreadsheet has changed in the source, such as 004 to 4.

        A line then goes by its ``id``, but only to a row that no other line has.
        """
        lost = (self.lines["place"] == NOT_FOUND).to_numpy()
        if not lost.any() or not any("id_hash" in saved.cells for saved in files):
            return
        without_hashes = [
            replace(saved, cells=saved.cells.drop(columns="id_hash", errors="ignore"))
            for saved in files
        ]
        places = np.concatenate([find_places(saved, self._keys) for saved in without_hashes])
        matched = np.flatnonzero(lost & (places >= 0))
        unclaimed = matched[~self.listed[places[matched]]]

        # If lines with different ids, such as 04 and 004, lead to one row, none of them gets it.
        ids = self.lines["id"].iloc[unclaimed]
        ids_per_row = ids.groupby(places[unclaimed]).transform("nunique").to_numpy()
        certain = unclaimed[ids_per_row == 1]
        self.lines.loc[certain, "place"] = places[certain]

    def _answer(self, line: Line) -> int:
        """Return the class that a line decides on, or `UNSURE` or `DROPPED`."""
        meanings = self._spellings.meanings(line.decision)
        word = label_key(line.decision)
        if not meanings and word.strip("()") in NO_CLASS:
            return NO_CLASS[word.strip("()")]
        if not meanings and word not in DECISION_WORDS:
            known = [*self._classes, "keep", "accept", *NO_CLASS]
            raise InputError(
                f"{_where(line)}: the decision {line.decision!r} is no class, nor keep, accept, "
                f"unsure or drop. {nearest(line.decision, known)} A class that is read as no "
                "label, such as NA, needs data.missing."
            )
        if not meanings:
            meanings = self._spellings.meanings(getattr(line, DECISION_WORDS[word]))
            if word == "keep" and line.place >= 0 and self._labels[line.place] in meanings:
                meanings = [self._labels[line.place]]
        if not meanings:
            cell = getattr(line, DECISION_WORDS[word])
            raise InputError(
                f"{_where(line)}: there is no single label to {line.decision}, as {cell!r} is no "
                "class. If a spreadsheet has made it a date or a number, import that column as "
                "text. If it is a class that is read as no label, set data.missing."
            )
        if len(meanings) > 1:
            protected = " or ".join(map(self._spellings.protected, meanings))
            raise InputError(
                f"{_where(line)}: a spreadsheet saves the classes {' and '.join(meanings)} alike, "
                f"so the decision {line.decision!r} could be either. Write {protected}."
            )
        return self._numbers[meanings[0]]

    def _refuse_lost(self, decided: pd.DataFrame) -> None:
        """Refuse a decision that has no row, unless it gives no class and its row was deleted."""
        lost = decided[decided["place"] < 0]
        harmless = (lost["answer"] < 0) & (lost["place"] == NOT_FOUND)
        if harmless.any() and self._has_no_new_rows():
            lost = lost[~harmless]
        for line in lost.itertuples():
            raise InputError(f"{line.path}: {_why_lost(line)}")

    def _has_no_new_rows(self) -> bool:
        """Say whether the audits account for every row, so that a lost one must be deleted.

        An edited row gets a new id, and so looks like a new row. But so do the remaining ones of
        several equal rows, once one is deleted. Hence a row without a line is accounted for if an
        undecided line without a row has its cells and label.
        """
        unlisted = self._keys.assign(label=self._labels)[~self.listed]

        lost = self.lines[self.lines["place"] == NOT_FOUND]
        lost = lost.sort_values("decided").drop_duplicates(["file", "id"], keep="last")
        waiting = lost[~lost["decided"]]
        waiting = waiting.assign(label=waiting["original"].map(self.class_name))

        def contents(rows: pd.DataFrame) -> Counter[tuple[str, ...]]:
            rows = rows.assign(id=without_twin_number(rows["id"]))
            columns = ["id", "label", "file"] if "file" in self._keys else ["id", "label"]
            return Counter(rows[columns].itertuples(index=False, name=None))

        return contents(unlisted) <= contents(waiting)  # as multisets

    def _refuse_conflicts(self, decided: pd.DataFrame) -> None:
        answers = decided.drop_duplicates(["place", "answer"])
        for line in answers[answers["place"].duplicated()].itertuples():
            other = answers[answers["place"] == line.place].iloc[0]
            raise InputError(
                f"{_where(line)}: another decision on that row differs. It is "
                f"{other['decision']!r}, in {other['path']}. Clear one of them."
            )

    def _check_labels(self, decided: pd.DataFrame, places_now: Labels) -> None:
        for line in decided.itertuples():
            if places_now[line.place] == NOT_FOUND:
                raise InputError(
                    f"{_where(line)}: the label was {line.original!r}, but none of the rows that "
                    "equal it has that now. Clear that decision, or audit the data again."
                )
            self._check_label(line, self._labels[places_now[line.place]])

    def _set_original_labels(self, decided: pd.DataFrame, places_now: Labels) -> None:
        """Take them from the files, as the source may have been corrected since the audit."""
        known = decided[decided["has_original"]]
        originals = [
            self._original(line, self._labels[places_now[line.place]])
            for line in known.itertuples()
        ]
        before = read_evidence(pd.Series(originals, dtype=object), self._classes)
        self.decisions.before[places_now[known["place"]]] = before

    def _set_sample_weights(self, places_now: Labels) -> None:
        """Work out how many undecided rows each decided one stands for, in each audit's queue.

        A line's ``ask`` is its turn in the queue, and ``chance`` its chance of being drawn. Its
        ``weight`` is from the queues of earlier audits.
        """
        for _, lines in self.lines[self.lines["place"] >= 0].groupby("audit"):
            answered_places = lines["place"][lines["decided"]]
            queue = lines.drop_duplicates("place")
            answered = queue["place"].isin(answered_places).to_numpy()
            earlier = queue["weight"].to_numpy() * answered
            asks, chances = queue["ask"].to_numpy(), queue["chance"].to_numpy()
            weights = sample_weights(earlier, asks, chances, answered)
            self.decisions.weights[places_now[queue["place"][answered]]] = weights[answered]

    def _places_now(self, decided: pd.DataFrame) -> Labels:
        """Map the place that a decided line's keys name to the place of the row that was decided.

        The two differ only if twins, which are rows equal but for the label, have been reordered.
        Their ids go by their order, so a line's id may now name another of them.
        """
        group_of = self._decided_twin_groups(decided)
        lines = self.lines[self.lines["place"].isin(group_of.index)].drop_duplicates("place")
        answers = dict(zip(decided["place"], decided["answer"], strict=True))
        twins = {
            line.place: self._twin(line, answers.get(line.place, NO_LABEL))
            for line in lines.itertuples()
        }

        places_now = np.arange(len(self._keys))
        for members in group_of.groupby(group_of).groups.values():
            labels = {place: self._labels[place] for place in members}
            moves = follow_twins([twins[place] for place in members if place in twins], labels)
            places_now[list(moves)] = list(moves.values())
        return places_now

    def _decided_twin_groups(self, decided: pd.DataFrame) -> pd.Series:
        """Number the groups of twins that hold a decided row. The index is each twin's place."""
        ids = self._keys["id"].astype(str)
        contents = without_twin_number(ids)
        rows = pd.DataFrame({"file": self._keys.get("file", ""), "content": contents})
        group_of = rows[contents != ids].groupby(["file", "content"]).ngroup()
        decided_groups = group_of[group_of.index.isin(decided["place"])]
        return group_of[group_of.isin(decided_groups)]

    def _twin(self, line: Line, answer: int) -> Twin:
        label = self._original(line, self._labels[line.place])
        if answer == NO_LABEL:
            return Twin(line.place, label, decided_label=None)
        return Twin(line.place, label, self._classes[answer] if answer >= 0 else label)

    def _original(self, line: Line, label: str) -> str:
        """Return the data's ``label`` if the ``original`` cell spells it, or else that class."""
        if self._is_label(line.original, label):
            return label
        return self.class_name(line.original)

    def _is_label(self, cell: str, label: str) -> bool:
        return label_key(cell) == label_key(label) or label in self._spellings.meanings(cell)

    def _check_label(self, line: Line, label: str) -> None:
        """Refuse a row whose label is neither the audited nor the decided one."""
        is_decided_label = line.answer >= 0 and self._classes[line.answer] == label
        is_listed_label = self._is_label(line.original, label) or self._is_label(line.given, label)
        # The first release wrote a decided class over the label, and kept no other.
        is_unknown = not line.has_original and label_key(line.given) == label_key(line.decision)
        has_no_label = not label  # as after a change to data.missing
        if not (is_decided_label or is_listed_label or is_unknown or has_no_label):
            raise InputError(
                f"{_where(line)}: the label was {line.original!r}, but the data now has {label!r}. "
                "Clear that decision, or audit the data again."
            )

    def _refuse_moved(self, waiting: pd.DataFrame) -> None:
        """Refuse lines that go by row number, if the undecided ones' labels no longer match."""
        labels = self._labels[waiting["place"].clip(lower=0)]
        changed = sum(
            not (self._is_label(line.given, label) or self._is_label(line.suggested, label))
            for line, label in zip(waiting.itertuples(), labels, strict=True)
        )
        if (waiting["place"] < 0).any() or changed > _MAX_CHANGED_SHARE * len(waiting):
            raise InputError(
                f"{waiting['path'].iloc[0]} names its rows only by number, and the data's rows "
                "have moved since. Put them back in the order in which they were audited."
            )


def _where(line: Line) -> str:
    return f"{line.path}, for row {line.row}"


def _why_lost(line: Line) -> str:
    inside = f" in {line.file}" if line.file else ""
    if line.place == AMBIGUOUS:
        return (
            f"the decided row {line.id or line.row!r}{inside} could be several rows, whose ids or "
            "sites a spreadsheet saves as one number. Write them as the data has them."
        )
    if line.image and not line.id:
        return f"the data has no image {line.image}{inside}."
    if not line.id:
        return f"the data has no row {line.row}{inside}."
    return (
        f"the data no longer has the decided row {line.id!r}{inside}, which was row {line.row}. "
        "If you have deleted it, clear that decision: one of the rows that no audit lists might "
        "be that row. If its id or its file's name has changed, undo that. Without data.id, its "
        "cells are its id, so leave a new column out with data.drop."
    )
