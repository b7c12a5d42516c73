"""Turn the cells of audit files into decisions on rows.

There is one rule: a decision is applied to its row, or the files are refused.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from fedsift.core.decisions import DROPPED, UNSURE, Decisions
from fedsift.core.errors import InputError, nearest
from fedsift.core.evidence import NO_LABEL, Evidence, Labels
from fedsift.data.audit_cells import DECISION_WORDS, SavedAudit, is_decided, numbers_in
from fedsift.data.cells import Mask
from fedsift.data.identity import without_twin_number
from fedsift.data.labels import given_names, label_key, read_evidence
from fedsift.data.row_matching import AMBIGUOUS, NOT_FOUND, Twin, find_places, follow_twins
from fedsift.data.spreadsheets import Spellings
from fedsift.methods.sampling import sample_weights

NO_CLASS = {"unsure": UNSURE, "drop": DROPPED}

_MOVED = 0.02  # the share of other labels from which rows without an id are taken to have moved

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

        self.decisions = Decisions.none(evidence.copy())
        self._apply(decided)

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
        plain = [replace(s, cells=s.cells.drop(columns="id_hash", errors="ignore")) for s in files]
        by_id = np.concatenate([find_places(saved, self._keys) for saved in plain])
        found = lost & (by_id >= 0) & ~self.listed[by_id.clip(min=0)]
        ids = self.lines["id"][found].groupby(by_id[found]).transform("nunique")
        found[found] = ids.to_numpy() == 1
        self.lines.loc[found, "place"] = by_id[found]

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
        """Say whether every row is a listed one, so that none can be an edited one.

        Where one of several equal rows is deleted, the others get new ids.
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

        return contents(unlisted) <= contents(waiting)

    def _refuse_conflicts(self, decided: pd.DataFrame) -> None:
        answers = decided.drop_duplicates(["place", "answer"])
        for line in answers[answers["place"].duplicated()].itertuples():
            other = answers[answers["place"] == line.place].iloc[0]
            raise InputError(
                f"{_where(line)}: another decision on that row differs. It is "
                f"{other['decision']!r}, in {other['path']}. Clear one of them."
            )

    def _apply(self, decided: pd.DataFrame) -> None:
        """Check each decided row's label, and fill in `decisions`."""
        places = self._places_now(decided)
        for line in decided.itertuples():
            if places[line.place] == NOT_FOUND:
                raise InputError(
                    f"{_where(line)}: the label was {line.original!r}, but none of the rows that "
                    "equal it has that now. Clear that decision, or audit the data again."
                )
            self._check_label(line, self._labels[places[line.place]])
        self.decisions.answers[places[decided["place"]]] = decided["answer"]

        # The source may have been corrected since, so the file knows best what the label was.
        known = decided[decided["has_original"]]
        originals = [
            self._original(line, self._labels[places[line.place]]) for line in known.itertuples()
        ]
        before = read_evidence(pd.Series(originals, dtype=object), self._classes)
        self.decisions.before[places[known["place"]]] = before

        for _, lines in self.lines[self.lines["place"] >= 0].groupby("audit"):
            answered_places = lines["place"][lines["decided"]]
            queue = lines.drop_duplicates("place")
            answered = queue["place"].isin(answered_places).to_numpy()
            earlier = queue["weight"].to_numpy() * answered
            asks, chances = queue["ask"].to_numpy(), queue["chance"].to_numpy()
            weights = sample_weights(earlier, asks, chances, answered)
            self.decisions.weights[places[queue["place"][answered]]] = weights[answered]

    def _places_now(self, decided: pd.DataFrame) -> Labels:
        """Return, for each place that a decided line names, where its row is now.

        The two differ only among equal rows, whose ids go by their order.
        """
        places = np.arange(len(self._keys))
        ids = self._keys["id"].astype(str)
        contents = without_twin_number(ids)
        twins = pd.DataFrame({"file": self._keys.get("file", ""), "content": contents})
        twins = twins[contents != ids]
        group_numbers = twins.groupby(["file", "content"]).ngroup()
        wanted = group_numbers[group_numbers.index.isin(decided["place"])]
        group_numbers = group_numbers[group_numbers.isin(wanted)]

        lines = self.lines[self.lines["place"].isin(group_numbers.index)]
        answers = dict(zip(decided["place"], decided["answer"], strict=True))
        listed = {}
        for line in lines.drop_duplicates("place").itertuples():
            label = self._original(line, self._labels[line.place])
            answer = answers.get(line.place, NO_LABEL)
            decided_label = self._classes[answer] if answer >= 0 else label
            is_decided = answer != NO_LABEL
            listed[line.place] = Twin(line.place, label, decided_label if is_decided else None)

        for members in group_numbers.groupby(group_numbers).groups.values():
            labels = {place: self._labels[place] for place in members}
            moves = follow_twins([listed[place] for place in members if place in listed], labels)
            places[list(moves)] = list(moves.values())
        return places

    def _original(self, line: Line, label: str) -> str:
        """Return a line's label before any decision. If it may be the data's ``label``, it is."""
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
        """Only the undecided rows' labels can show that row numbers no longer hold."""
        labels = self._labels[waiting["place"].clip(lower=0)]
        changed = sum(
            not (self._is_label(line.given, label) or self._is_label(line.suggested, label))
            for line, label in zip(waiting.itertuples(), labels, strict=True)
        )
        if (waiting["place"] < 0).any() or changed > _MOVED * len(waiting):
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
