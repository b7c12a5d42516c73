"""What the two reference lines are given, which no federated method may have."""

from collections.abc import Mapping

import numpy as np

from fedsift.core.errors import InputError
from fedsift.core.evidence import NO_LABEL, Evidence, Labels, from_labels, is_informative
from fedsift.data.tables import Indices


def cleaned(given: Evidence, truth: Labels | None, notes: list[str]) -> Evidence:
    """Return the source's evidence, with the true label for each labelled row that has one."""
    if truth is None:
        raise InputError(
            "strategy.name=clean trains on the true labels, and this data has none. "
            "Set data.true-label or noise.kind."
        )
    notes.append("As a reference, the sites train on the true labels.")
    classes = given.shape[1]
    known = is_informative(given) & (truth != NO_LABEL) & (truth < classes)
    return np.where(known[:, None], from_labels(truth, classes), given)


def pooled(site_rows: Mapping[str, Indices], notes: list[str]) -> dict[str, Indices]:
    """Return one site that holds the rows of all."""
    notes.append(f"As a reference, one site holds the rows and labels of all {len(site_rows)}.")
    return {"pooled": np.sort(np.concatenate(list(site_rows.values())))}
