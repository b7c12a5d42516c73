"""What became of each row's label, by the sites' audits and the true labels.

All sites are read and counted together, as pandas takes longer to start than to do a small site.
"""

import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fedsift.core.errors import StoreError
from fedsift.core.evidence import NO_LABEL, Evidence, Labels, is_informative, single_labels
from fedsift.core.site import BELIEVED
from fedsift.core.tensors import Array, Tensors
from fedsift.data.decisions.spreadsheets import unprotected
from fedsift.data.site_data import SiteData
from fedsift.evaluation.metrics.curves import ranking_metrics

_BATCH_BYTES = 2**23  # of audit files, parsed at once
_COLUMNS = {"row", "file", "action", "suggested", "suspicion"}

Measured = tuple[float, int]
"""A share, and the number of rows that it is measured on, which may be none."""


@dataclass(frozen=True)
class Truth:
    """One site's true labels, beside the evidence that it was given."""

    labels: Labels
    evidence: Evidence
    rows: NDArray[np.int64]  # with ``files``, their places in the source, as in audit.csv
    files: NDArray[np.object_] | None
    training_labels: Labels  # the single ones, of the rows that train; those come first

    @classmethod
    def of(cls, site: SiteData, labels: Labels) -> "Truth":
        training_labels = single_labels(site.training_evidence())
        return cls(labels, site.evidence, site.rows, site.files, training_labels)


def wrong_among_trained(truth: Truth, state: Tensors) -> tuple[int, int]:
    """Count the wrong labels among those that a site in this state trains on, and then all.

    A soft label counts as its likeliest class. A row without a true label does not count.
    """
    labels = np.asarray(state.get("labels", truth.training_labels))
    if "soft" in state:
        labels = np.where(labels == NO_LABEL, _likeliest(state["soft"].numpy()), labels)
    if BELIEVED in state:
        labels = _likeliest(state[BELIEVED].numpy())
    true = truth.labels[: len(labels)]
    is_scored = (labels != NO_LABEL) & (true != NO_LABEL)
    return int((labels != true)[is_scored].sum()), int(is_scored.sum())


def _likeliest(weights: Array) -> Labels:
    return np.where(weights.any(1), weights.argmax(1), NO_LABEL)


def read_outcome(
    truths: Sequence[Truth], audits: Sequence[Path], classes: list[str]
) -> pd.DataFrame:
    """Return each row's site, its true, given and final label, its candidates and its suspicion.

    Sites are numbered by their place in ``truths``. One without an audit keeps its labels.
    """
    starts = np.cumsum([0, *(len(truth.labels) for truth in truths)])
    evidence = np.concatenate([truth.evidence for truth in truths])
    given = single_labels(evidence)
    final, suspicion = given.copy(), np.zeros(len(given))
    for sites, content in _joined_files(audits):
        audit = _in_site_order(_verdicts(content), [truths[site] for site in sites])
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
    """Yield the numbers of some files that have the same header, and one CSV with their rows."""
    sites, header, content = list[int](), b"", io.BytesIO()
    for site, path in enumerate(audits):
        try:
            own, _, body = path.read_bytes().partition(b"\n")
        except FileNotFoundError:  # a failed site has none
            continue
        if sites and (own != header or content.tell() > _BATCH_BYTES):
            yield sites, io.BytesIO(content.getvalue())
            sites, content = [], io.BytesIO()
        if not sites:
            content.write((header := own) + b"\n")
        sites.append(site)
        content.write(body)
    if sites:
        yield sites, io.BytesIO(content.getvalue())


def _verdicts(content: io.BytesIO) -> pd.DataFrame:
    """Read back the verdicts that the sites have just written. No decision is read here."""
    types = {"file": str, "action": str, "suggested": str}
    table = pd.read_csv(content, usecols=_COLUMNS.__contains__, dtype=types, keep_default_na=False)
    for name in table.columns.intersection(["file", "suggested"]):
        plain = {cell: unprotected(cell.removeprefix("'")) for cell in table[name].unique()}
        table[name] = table[name].map(plain)
    return table


def _in_site_order(audit: pd.DataFrame, truths: list[Truth]) -> pd.DataFrame:
    """Put the rows of these sites' audits, which are most suspect first, in the sites' order."""
    site = np.arange(len(truths)).repeat([len(truth.rows) for truth in truths])
    if len(audit) == len(site):
        listed, wanted = [site, audit["row"]], [site, np.concatenate([t.rows for t in truths])]
        if files := [truth.files for truth in truths if truth.files is not None]:
            listed, wanted = [*listed, audit["file"]], [*wanted, np.concatenate(files)]
        found = pd.MultiIndex.from_arrays(listed).get_indexer(pd.MultiIndex.from_arrays(wanted))
        if (found >= 0).all():
            return audit.iloc[found]
    raise StoreError("A site's audit.csv was changed before it could be scored.")


def label_figures(outcome: pd.DataFrame) -> dict[str, Measured]:
    """Return the shares of wrong, missing, ambiguous and rightly filled labels."""
    return site_label_figures(outcome.assign(site=0), 1)[0]


def site_label_figures(outcome: pd.DataFrame, sites: int) -> list[dict[str, Measured]]:
    """Return `label_figures` for each site."""
    names = "site", "true", "given", "final", "candidates"
    site, true, given, final, candidates = (outcome[name].to_numpy() for name in names)

    def shares(marked: NDArray[np.bool_], among: NDArray[np.bool_]) -> Iterator[Measured]:
        hits, rows = (np.bincount(site[own], minlength=sites) for own in (marked & among, among))
        return zip((hits / rows.clip(min=1)).tolist(), rows.tolist(), strict=True)

    single, every = (true != NO_LABEL) & (given != NO_LABEL), np.ones(len(site), bool)
    filled = (true != NO_LABEL) & (given == NO_LABEL) & (final != NO_LABEL)
    figures = {
        "wrong_before": shares(given != true, single),
        "wrong_after": shares(final != true, single),
        "missing": shares(candidates == 0, every),
        "ambiguous": shares(candidates > 1, every),
        "filled_right": shares(final == true, filled),
    }
    return [dict(zip(figures, own, strict=True)) for own in zip(*figures.values(), strict=True)]


def audit_figures(outcome: pd.DataFrame) -> dict[str, Measured]:
    """Return how well the suspicion finds the wrong ones among the single labels."""
    true, given, suspicion = (outcome[name].to_numpy() for name in ("true", "given", "suspicion"))
    single = (true != NO_LABEL) & (given != NO_LABEL)
    wrong = (given != true)[single]
    if wrong.all() or not wrong.any():
        return dict.fromkeys(["auroc", "average_precision"], (0, 0))
    metrics = ranking_metrics(wrong, suspicion[single])
    return {name: (value, len(wrong)) for name, value in metrics.items()}
