"""Turn the cells of audit files into decisions on rows.

There is one rule: a decision is applied to its row, or the files are refused. Since the audit, a
spreadsheet may have changed the files, and a person may have sorted, corrected or deleted rows of
the data. `DecisionReader` takes five steps, which its constructor lists.

A *line* is a row of an audit file, and a *row* is one of the data. A row's *place* is its position
in the data.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from fedsift.auditing.stages.sampling import sample_weights
from fedsift.core.arrays import Mask
from fedsift.core.decisions import Decisions
from fedsift.core.errors import InputError
from fedsift.core.evidence import NO_LABEL, Evidence, Labels
from fedsift.data.decisions.answers import AnswerReader, Line, locate
from fedsift.data.decisions.audit_cells import SavedAudit, numbers_in
from fedsift.data.decisions.decision_cells import GROUP_COLUMN, IN_GROUP, is_decided
from fedsift.data.decisions.row_matching import AMBIGUOUS, NOT_FOUND, find_places
from fedsift.data.decisions.twins import Twin, follow_twins, twin_groups
from fedsift.data.identity import without_twin_number
from fedsift.data.labels.coding import given_names, label_key, read_evidence

# Rows without an id are taken to be reordered if more of the undecided ones have another label.
_MAX_CHANGED_SHARE = 0.02


class DecisionReader:
    """Reads the decisions of some audits, and finds each one's row.

    Args:
        audits: For each audit, its saved copies. The first of them gives the review queue.
        keys: The n rows of the data, as `row_matching` describes them.
        evidence: n × C, their labels before any decision.
        classes: The names of the C classes.
        labels_as_listed: False if a simulation has changed the labels that the files show.

    Attributes:
        lines: The lines of all files, in order. Beside a line's cells stand its file's ``path``,
            the number of its ``audit``, whether it is ``decided``, and the ``place`` that its keys
            name. That is negative if they name no single row.
        decisions: The decisions on the n rows.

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
        self._answers = AnswerReader(classes)
        self._labels = given_names(evidence, classes)  # as the data has them now

        # 1. Find each line's row.
        tables = [
            self._lines_of(saved, number, labels_as_listed)
            for number, copies in enumerate(audits)
            for saved in copies
        ]
        self.lines = pd.concat(tables, ignore_index=True)
        self._follow_resaved_ids([saved for copies in audits for saved in copies])

        # 2. Read what each decision means.
        decided = self.lines[self.lines["decided"]]
        decided = decided.assign(answer=[self._answer(line) for line in decided.itertuples()])

        # 3. Refuse decisions that have no row, or that contradict each other.
        self._refuse_lost(decided)
        decided = decided[decided["place"] >= 0]
        _refuse_conflicts(decided)

        # 4. Follow reordered twins, and check that each decided row has a label that it may have.
        places_now = self._follow_twins(decided)
        for line in decided.itertuples():
            self._check_label(line, places_now[line.place])

        # 5. Record the answers, the labels before them, and their weights in the review's sample.
        in_group = np.zeros(len(evidence), bool)
        in_group[places_now[decided["place"]]] = decided["in_group"]
        self.decisions = replace(Decisions.none(evidence.copy()), in_group=in_group)
        self.decisions.answers[places_now[decided["place"]]] = decided["answer"]
        self._set_original_labels(decided, places_now)
        self._set_sample_weights(places_now)

    @property
    def listed(self) -> Mask:
        """A mask of the rows that some file has a line for."""
        return np.isin(np.arange(len(self._keys)), self.lines["place"])

    def class_name(self, cell: str) -> str:
        """Return the class that a cell names, or the cell if it names none or several."""
        return self._answers.class_name(cell)

    # Step 1

    def _lines_of(self, saved: SavedAudit, audit: int, labels_as_listed: bool) -> pd.DataFrame:
        """Return a file's part of `lines`, with the same columns whoever wrote the file."""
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
            in_group=cells.get(GROUP_COLUMN, "") == IN_GROUP,
            **{name: numbers_in(cells, name) for name in ("ask", "chance", "weight")},
            place=find_places(saved, self._keys),
            path=str(saved.path),
            audit=audit,
        )
        goes_by_number = not {"id_hash", "id", "image"} & set(cells)
        if goes_by_number and labels_as_listed:
            self._refuse_moved(lines[~lines["decided"]])
        return lines

    def _refuse_moved(self, undecided: pd.DataFrame) -> None:
        """Refuse lines that go by row number, if the undecided ones' labels no longer match."""
        spells = self._answers.spells
        labels = self._labels[undecided["place"].clip(lower=0)]
        changed = sum(
            not (spells(line.given, label) or spells(line.suggested, label))
            for line, label in zip(undecided.itertuples(), labels, strict=True)
        )
        if (undecided["place"] < 0).any() or changed > _MAX_CHANGED_SHARE * len(undecided):
            raise InputError(
                f"{undecided['path'].iloc[0]} names its rows only by number, and the data's rows "
                "have moved since. Put them back in the order in which they were audited."
            )

    def _follow_resaved_ids(self, files: list[SavedAudit]) -> None:
        """Find the rows whose ids a spreadsheet has changed in the source, such as 004 to 4.

        The hash of such an id no longer matches. The line then goes by its ``id``, but only to a
        row that no other line has.
        """
        is_lost = (self.lines["place"] == NOT_FOUND).to_numpy()
        if not is_lost.any() or not any("id_hash" in saved.cells for saved in files):
            return
        without_hashes = [
            replace(saved, cells=saved.cells.drop(columns="id_hash", errors="ignore"))
            for saved in files
        ]
        places = np.concatenate([find_places(saved, self._keys) for saved in without_hashes])
        recovered = np.flatnonzero(is_lost & (places >= 0))
        unclaimed = recovered[~self.listed[places[recovered]]]

        # If lines with different ids, such as 04 and 004, lead to one row, none of them gets it.
        ids = self.lines["id"].iloc[unclaimed]
        ids_per_row = ids.groupby(places[unclaimed]).transform("nunique").to_numpy()
        certain = unclaimed[ids_per_row == 1]
        self.lines.loc[certain, "place"] = places[certain]

    # Step 2

    def _answer(self, line: Line) -> int:
        label = self._labels[line.place] if line.place >= 0 else None
        return self._answers.answer(line, label)

    # Step 3

    def _refuse_lost(self, decided: pd.DataFrame) -> None:
        """Refuse a decision that has no row, unless it gives no class and its row was deleted."""
        lost = decided[decided["place"] < 0]
        may_be_deleted = (lost["answer"] < 0) & (lost["place"] == NOT_FOUND)
        if may_be_deleted.any() and self._has_no_new_rows():
            lost = lost[~may_be_deleted]
        if len(lost):
            line = next(lost.itertuples())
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
        undecided = lost[~lost["decided"]]
        undecided = undecided.assign(label=undecided["original"].map(self.class_name))

        def contents(rows: pd.DataFrame) -> Counter[tuple[str, ...]]:
            rows = rows.assign(id=without_twin_number(rows["id"]))
            columns = ["id", "label", "file"] if "file" in self._keys else ["id", "label"]
            return Counter(rows[columns].itertuples(index=False, name=None))

        return contents(unlisted) <= contents(undecided)  # as multisets

    # Step 4

    def _follow_twins(self, decided: pd.DataFrame) -> Labels:
        """Map the place that a decided line's keys name to the place of the row that was decided.

        The two differ only if `twins` have been reordered.

        Returns:
            n places, with `NOT_FOUND` where no twin has a label that the decided row may have.
        """
        group_of = twin_groups(self._keys, decided["place"])
        twin_lines = self.lines[self.lines["place"].isin(group_of.index)].drop_duplicates("place")
        answers = dict(zip(decided["place"], decided["answer"], strict=True))
        twins = {
            line.place: self._twin(line, answers.get(line.place, NO_LABEL))
            for line in twin_lines.itertuples()
        }

        places_now = np.arange(len(self._keys))
        for members in group_of.groupby(group_of).groups.values():
            listed = [twins[place] for place in members if place in twins]
            labels = {place: self._labels[place] for place in members}
            moves = follow_twins(listed, labels)
            places_now[list(moves)] = list(moves.values())
        return places_now

    def _twin(self, line: Line, answer: int) -> Twin:
        label = self._answers.original_label(line, self._labels[line.place])
        if answer == NO_LABEL:
            return Twin(line.place, label, decided_label=None)
        decided_label = self._classes[answer] if answer >= 0 else label
        return Twin(line.place, label, decided_label)

    def _check_label(self, line: Line, place: int) -> None:
        """Refuse a decided line whose row now has neither the audited nor the decided label."""
        if place == NOT_FOUND:
            raise InputError(
                f"{locate(line)}: the label was {line.original!r}, but none of the rows that "
                "equal it has that now. Clear that decision, or audit the data again."
            )
        label = self._labels[place]
        spells = self._answers.spells
        is_decided_label = line.answer >= 0 and self._classes[line.answer] == label
        is_audited_label = spells(line.original, label) or spells(line.given, label)
        # The oldest audit files have a decided class in place of the label, which is then unknown.
        is_unknown = not line.has_original and label_key(line.given) == label_key(line.decision)
        has_no_label = not label  # as after a change to data.missing
        if not (is_decided_label or is_audited_label or is_unknown or has_no_label):
            raise InputError(
                f"{locate(line)}: the label was {line.original!r}, but the data now has {label!r}. "
                "Clear that decision, or audit the data again."
            )

    # Step 5

    def _set_original_labels(self, decided: pd.DataFrame, places_now: Labels) -> None:
        """Set `Decisions.before` from the files, as the source may have been corrected since."""
        with_original = decided[decided["has_original"]]
        originals = [
            self._answers.original_label(line, self._labels[places_now[line.place]])
            for line in with_original.itertuples()
        ]
        before = read_evidence(pd.Series(originals, dtype=object), self._classes)
        self.decisions.before[places_now[with_original["place"]]] = before

    def _set_sample_weights(self, places_now: Labels) -> None:
        """Work out how many rows each one stands for, in the sample of each audit's queue.

        A line's ``ask`` is its turn in the queue, and ``chance`` its chance of being drawn. Its
        ``weight`` is from the queues of earlier audits.
        """
        # A decided row may have changed places with an undecided twin, which then gets no weight.
        is_decided_row = self.decisions.answers != NO_LABEL
        is_read = self.decisions.read
        for _, lines in self.lines[self.lines["place"] >= 0].groupby("audit"):
            queue = lines.drop_duplicates("place")
            places = places_now[queue["place"]]
            is_answered = queue["place"].isin(lines["place"][lines["decided"]]).to_numpy()
            weights = sample_weights(
                queue["weight"].to_numpy(),
                queue["ask"].to_numpy(),
                queue["chance"].to_numpy(),
                is_answered & is_read[places],
            )
            has_weight = (weights > 0) & (is_answered | ~is_decided_row[places])
            self.decisions.weights[places[has_weight]] = weights[has_weight]


def _refuse_conflicts(decided: pd.DataFrame) -> None:
    """Refuse two lines that give one row different answers."""
    answers = decided.drop_duplicates(["place", "answer"])
    conflicting = answers[answers["place"].duplicated()]
    if len(conflicting):
        line = next(conflicting.itertuples())
        other = answers[answers["place"] == line.place].iloc[0]
        raise InputError(
            f"{locate(line)}: another decision on that row differs. It is "
            f"{other['decision']!r}, in {other['path']}. Clear one of them."
        )


def _why_lost(line: Line) -> str:
    """Explain to the user why a decided line has no row."""
    in_file = f" in {line.file}" if line.file else ""
    if line.place == AMBIGUOUS:
        return (
            f"the decided row {line.id or line.row!r}{in_file} could be several rows, whose ids or "
            "sites a spreadsheet saves as one number. Write them as the data has them."
        )
    if line.image and not line.id:
        return f"the data has no image {line.image}{in_file}."
    if not line.id:
        return f"the data has no row {line.row}{in_file}."
    return (
        f"the data no longer has the decided row {line.id!r}{in_file}, which was row {line.row}. "
        "If you have deleted it, clear that decision: one of the rows that no audit lists might "
        "be that row. If its id or its file's name has changed, undo that. Without data.id, its "
        "cells are its id, so leave a new column out with data.drop."
    )
