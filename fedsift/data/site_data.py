"""All that a node holds of a site. Tasks and trainers get only a `Site`, which has less."""

from dataclasses import dataclass

import numpy as np

from fedsift.core.arrays import Indices, Mask
from fedsift.core.decisions import Decisions
from fedsift.core.evidence import Evidence, class_counts, is_ambiguous, is_informative
from fedsift.core.site import Groups, SiteGraph
from fedsift.core.stats import SiteStats
from fedsift.data.array_types import Features, Names
from fedsift.data.graph import is_featureless
from fedsift.data.sheet import Sheet


@dataclass(frozen=True)
class SiteData:
    """A site's n rows, as `fedsift.data.pipeline` leaves them. Those that train come first.

    Attributes:
        name: The site's name.
        features: n × d, or n images.
        evidence: n × C, with any ``decisions`` applied.
        rows: Each row's number in its source file, from 0.
        files: Each row's source file, if there are several.
        graph: The user's graph, whose nodes are the rows.
        stopping: Marks the rows whose labels only decide when to stop.
        decisions: What a reviewer has decided on each row.
        held: How many of the last rows are held out: audited, but not trained on.
        sheet: The user's cells, which may include a column with the truth. Arrays have none.
        ids: With a sheet, what tells the rows apart. See `fedsift.data.identity`.
        site_in_id: Whether another site's row in the same file may have the same id.
        groups: The rows that belong together, by ``data.group`` or as copies.
    """

    name: str
    features: Features
    evidence: Evidence
    rows: Indices
    files: Names | None = None
    graph: SiteGraph | None = None
    stopping: Mask | None = None
    decisions: Decisions | None = None
    held: int = 0
    sheet: Sheet | None = None
    ids: Names | None = None
    site_in_id: bool = False
    groups: Groups | None = None

    def without_held(self) -> Evidence:
        """Return a view of the evidence of all rows but those that are held out."""
        return self.evidence[: len(self.evidence) - self.held]

    def training_evidence(self) -> Evidence:
        """Return a copy of `without_held`, in which the ``stopping`` rows have no label."""
        is_hidden = False if self.stopping is None else self.stopping[:, None]
        return self.without_held() | is_hidden

    def stats(self, trainer: str) -> SiteStats:
        """Return the counts that the site reports to the server, with the name of its trainer."""
        evidence = self.without_held()
        labelled = int(is_informative(self.training_evidence()).sum())
        matrix = self.features if self.features.ndim == 2 else np.zeros(1)  # images are not read
        return SiteStats(
            trainer=trainer,
            rows=len(evidence),
            held=self.held,
            labelled=labelled,
            stopping=int(is_informative(evidence).sum()) - labelled,
            counts=class_counts(evidence).tolist(),
            sets=int(self._has_candidate_set().sum()),
            boundary=self.graph.slots.shape[1] if self.graph else 0,
            nonzero=int(np.count_nonzero(matrix)),
            negative=bool(matrix.min() < 0),
            featureless=is_featureless(self.features),
        )

    def _has_candidate_set(self) -> Mask:
        """Mark the rows with several candidates.

        A set of all classes has the same evidence as no label. Only a table's cells tell which.
        """
        if self.sheet and self.sheet.several is not None:
            return np.asarray(self.sheet.several & (self.evidence.sum(1) > 1))
        return is_ambiguous(self.evidence)
