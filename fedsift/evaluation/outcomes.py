"""What became of each row's label, by the sites' audits and the true labels.

All sites are read and counted together, as a call of pandas costs more than a small site's rows.
"""

import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fedsift.core.arrays import Array, Mask
from fedsift.core.errors import StoreError
from fedsift.core.evidence import NO_LABEL, Evidence, Labels, is_informative, single_labels
from fedsift.data.array_types import Features
from fedsift.data.decisions.spreadsheets import unprotected
from fedsift.data.site_data import SiteData
from fedsift.evaluation.metrics.curves import ranking_metrics
from fedsift.evaluation.metrics.relabels import Measured

_BATCH_BYTES = 2**23  # of audit files, parsed at once
_COLUMNS = {"row", "file", "action", "suggested", "suspicion"}


@dataclass(frozen=True)
class Truth:
    """One site's true labels, beside the evidence that it was given.

    Attributes:
        labels: The n true classes, with ``NO_LABEL`` where one is not known.
        evidence: n × C, the labels as the site has them.
        rows: Each row's number in its source, as in audit.csv.
        files: Each row's file, if the source has several.
        training_labels: The given single labels of the training rows, which come first.
        stopping: Marks the training rows whose labels only decide when to stop, if any do.
        features: The rows, as the network takes them.
    """

    labels: Labels
    evidence: Evidence
    rows: NDArray[np.int64]
    files: NDArray[np.object_] | None
    training_labels: Labels
    stopping: Mask | None
    features: Features

    @classmethod
    def of(cls, site: SiteData, labels: Labels) -> "Truth":
        """Pair a site's rows with their true labels."""
        given = single_labels(site.training_evidence())
        return cls(
            labels, site.evidence, site.rows, site.files, given, site.stopping, site.features
        )

    @property
    def training_classes(self) -> Labels:
        """The true classes of the training rows."""
        return self.labels[: len(self.training_labels)]

    @cached_property
    def class_counts(self) -> Array:
        """C, the training rows by their true class."""
        class_count = self.evidence.shape[1]
        known = self.training_classes[self.training_classes != NO_LABEL]
        return np.bincount(known, minlength=class_count)[:class_count]

    @cached_property
    def is_judged(self) -> Mask:
        """Marks the training rows that have both a single given label and a true one."""
        return np.asarray((self.training_labels != NO_LABEL) & (self.training_classes != NO_LABEL))

    @cached_property
    def is_wrong(self) -> Mask:
        """Marks the training rows whose single given label is wrong."""
        return np.asarray(self.is_judged & (self.training_labels != self.training_classes))

    @cached_property
    def is_noisy(self) -> bool:
        """Whether any of the site's single labels is wrong, held out or not."""
        given = single_labels(self.evidence)
        return bool(
            ((given != self.labels) & (given != NO_LABEL) & (self.labels != NO_LABEL)).any()
        )


def read_outcome(
    truths: Sequence[Truth], audits: Sequence[Path], classes: list[str]
) -> pd.DataFrame:
    """Join the sites' audits with their true labels.

    Args:
        truths: The true labels of each site.
        audits: The audit.csv of each. A site without that file keeps its labels.
        classes: The C names.

    Returns:
        A line for each row of all sites. ``site`` is its site's place in ``truths``. ``true``,
        ``given`` and ``final`` are classes, the last after the audit's relabels and fills.
        ``suspicion`` is the audit's, and ``candidates`` counts its labels: 0, 1 or a set's size.
    """
    starts = np.cumsum([0, *(len(truth.labels) for truth in truths)])
    evidence = np.concatenate([truth.evidence for truth in truths])
    given = single_labels(evidence)
    final = given.copy()
    suspicion = np.zeros(len(given))
    for sites, content in _joined_files(audits):
        audit = _in_site_order(_read_verdicts(content), [truths[site] for site in sites])
        places = np.concatenate([np.arange(starts[site], starts[site + 1]) for site in sites])
        changed = audit["action"].isin(["relabel", "fill"]).to_numpy()
        final[places[changed]] = pd.Index(classes).get_indexer(audit["suggested"][changed])
        suspicion[places] = audit["suspicion"]
    columns = {
        "site": np.arange(len(truths)).repeat(np.diff(starts)),
        "true": np.concatenate([truth.labels for truth in truths]),
        "given": given,
        "final": final,
        "suspicion": suspicion,
        "candidates": evidence.sum(1) * is_informative(evidence),
    }
    return pd.DataFrame(columns, copy=False)


def _joined_files(audits: Sequence[Path]) -> Iterator[tuple[list[int], io.BytesIO]]:
    """Join audit files with the same header into batches. Yield each one's sites, and its CSV."""
    sites: list[int] = []
    batch_header = b""
    batch = io.BytesIO()
    for site, path in enumerate(audits):
        try:
            header, _, body = path.read_bytes().partition(b"\n")
        except FileNotFoundError:  # a failed site has none
            continue
        if sites and (header != batch_header or batch.tell() > _BATCH_BYTES):
            yield sites, io.BytesIO(batch.getvalue())
            sites = []
            batch = io.BytesIO()
        if not sites:
            batch_header = header
            batch.write(header + b"\n")
        sites.append(site)
        batch.write(body)
    if sites:
        yield sites, io.BytesIO(batch.getvalue())


def _read_verdicts(content: io.BytesIO) -> pd.DataFrame:
    """Read back the verdicts that the sites have just written. No decision is read here."""
    types = {"file": str, "action": str, "suggested": str}
    table = pd.read_csv(content, usecols=_COLUMNS.__contains__, dtype=types, keep_default_na=False)
    for name in table.columns.intersection(["file", "suggested"]):
        plain = {cell: unprotected(cell.removeprefix("'")) for cell in table[name].unique()}
        table[name] = table[name].map(plain)
    return table


def _in_site_order(audit: pd.DataFrame, truths: list[Truth]) -> pd.DataFrame:
    """Reorder the joined audits, each sorted by suspicion, to match the rows of ``truths``."""
    site_numbers = np.arange(len(truths)).repeat([len(truth.rows) for truth in truths])
    if len(audit) == len(site_numbers):
        # A row is known by its site, its number and any file.
        audit_keys = [site_numbers, audit["row"]]
        truth_keys = [site_numbers, np.concatenate([truth.rows for truth in truths])]
        files = [truth.files for truth in truths if truth.files is not None]
        if files:
            audit_keys.append(audit["file"])
            truth_keys.append(np.concatenate(files))
        audit_index = pd.MultiIndex.from_arrays(audit_keys)
        places = audit_index.get_indexer(pd.MultiIndex.from_arrays(truth_keys))
        if (places >= 0).all():
            return audit.iloc[places]
    raise StoreError("A site's audit.csv was changed before it could be scored.")


def label_figures(outcome: pd.DataFrame) -> dict[str, Measured]:
    """Return the shares of wrong, missing, ambiguous and rightly filled labels."""
    return site_label_figures(outcome.assign(site=0), 1)[0]


def site_label_figures(outcome: pd.DataFrame, site_count: int) -> list[dict[str, Measured]]:
    """Return `label_figures` for each site."""
    site = outcome["site"].to_numpy()
    true = outcome["true"].to_numpy()
    given = outcome["given"].to_numpy()
    final = outcome["final"].to_numpy()
    candidates = outcome["candidates"].to_numpy()

    def shares(marked: NDArray[np.bool_], among: NDArray[np.bool_]) -> list[Measured]:
        hits = np.bincount(site[marked & among], minlength=site_count)
        rows = np.bincount(site[among], minlength=site_count)
        return list(zip((hits / rows.clip(min=1)).tolist(), rows.tolist(), strict=True))

    all_rows = np.ones(len(site), bool)
    is_single = (true != NO_LABEL) & (given != NO_LABEL)
    is_filled = (true != NO_LABEL) & (given == NO_LABEL) & (final != NO_LABEL)
    figures = {
        "wrong_before": shares(given != true, among=is_single),
        "wrong_after": shares(final != true, among=is_single),
        "missing": shares(candidates == 0, among=all_rows),
        "ambiguous": shares(candidates > 1, among=all_rows),
        "filled_right": shares(final == true, among=is_filled),
    }
    return [
        {name: by_site[number] for name, by_site in figures.items()} for number in range(site_count)
    ]


def audit_figures(outcome: pd.DataFrame) -> dict[str, Measured]:
    """Return how well the suspicion finds the wrong ones among the single labels."""
    true = outcome["true"].to_numpy()
    given = outcome["given"].to_numpy()
    suspicion = outcome["suspicion"].to_numpy()
    single = (true != NO_LABEL) & (given != NO_LABEL)
    wrong = (given != true)[single]
    if wrong.all() or not wrong.any():
        return dict.fromkeys(["auroc", "average_precision"], (0, 0))
    metrics = ranking_metrics(wrong, suspicion[single])
    return {name: (value, len(wrong)) for name, value in metrics.items()}
