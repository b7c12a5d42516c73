"""A site's state together with what only audit.csv holds, and the text of that file."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from fedsift.core.evidence import NO_LABEL
from fedsift.data.decisions.journal import ENTRY_COLUMN
from fedsift.reviewing.site_state import SiteState
from fedsift.store.audit_table import Columns, audit_text, decision_column


@dataclass(frozen=True, eq=False)
class Snapshot:
    """A site's state, with all else that its next audit.csv must hold.

    Attributes:
        state: The state.
        journal_entry: The id of the journal's last entry that the state includes, or an empty text.
        added_columns: The columns that a person has added to audit.csv, such as remarks.
        copies: For each place that a saved copy of audit.csv decides, the path of that copy.
        only_in_copies: The places that only such a copy decides.
    """

    state: SiteState
    journal_entry: str = ""
    added_columns: Columns = field(default_factory=dict)
    copies: dict[int, str] = field(default_factory=dict)
    only_in_copies: list[int] = field(default_factory=list)

    def audit_text(self) -> Iterator[str]:
        """Yield the text of audit.csv.

        It has the queue as it was drawn, and only the weights of earlier queues. From those, a
        later run works out the sample again, with any decisions that a spreadsheet has added.
        """
        state = self.state
        lesson = state.lesson
        classes = state.stored.classes
        site = replace(state.site, decisions=replace(state.decisions, weights=lesson.weights))
        verdicts = replace(state.verdicts, places=lesson.places)

        # A decision stays in the copy in which it was made, so that it can still be changed there.
        answers = state.answers.copy()
        answers[self.only_in_copies] = NO_LABEL
        more_columns = {"decision": decision_column(answers, classes), **self.added_columns}
        if self.journal_entry:
            more_columns[ENTRY_COLUMN] = np.full(len(answers), self.journal_entry, object)
        return audit_text(site, classes, verdicts, more_columns)
