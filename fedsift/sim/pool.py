"""Load all the rows of a simulation, and set the test rows aside."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedsift.config.schema import DataSettings
from fedsift.data.built_in import DATA_SETS, load_built_in
from fedsift.data.encoders import Encoder, ImageEncoder, fit_encoder
from fedsift.data.evidence import NO_LABEL, Labels
from fedsift.data.labels import class_numbers, find_classes, label_names
from fedsift.data.site_data import Features
from fedsift.data.tables import Table, read_table
from fedsift.errors import InputError, some
from fedsift.seeds import generator

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Pool:
    """The training rows before they are shared among sites, and the test rows.

    A true or test label of ``len(classes)`` or more is a class that no training row is given.
    """

    classes: list[str]
    encoder: Encoder
    features: Features
    labels: Labels
    truth: Labels | None
    rows: Indices
    test_features: Features
    test_labels: Labels
    files: NDArray[np.str_] | None = None
    sites: NDArray[np.str_] | None = None
    mirrors: bool = True  # whether a mirror image has the same class


def load_pool(data: DataSettings, seed: int, notes: list[str]) -> Pool:
    """Read and check the data. What the user should know about it is added to ``notes``."""
    if data.name:
        return _built_in(data.name, data, seed)
    assert data.path  # `parse` has made sure of both
    assert data.label
    return _own(data.path, data.label, data, seed, notes)


def hold_out(labels: Labels, fraction: float, rng: np.random.Generator) -> tuple[Indices, Indices]:
    """Split into kept and held-out rows. Each class gives its share, but never its last row."""
    order = rng.permutation(len(labels))
    order = order[labels[order].argsort(kind="stable")]
    ordered = labels[order]
    due = np.diff(np.floor(np.arange(len(order) + 1) * fraction + 0.5)) > 0
    first_of_class = np.diff(ordered, prepend=NO_LABEL - 1) > 0
    held = due & ~first_of_class & (ordered != NO_LABEL)
    return np.sort(order[~held]), np.sort(order[held])


def _split(
    labels: Labels, data: DataSettings, has_test: bool, seed: int
) -> tuple[Indices, Indices | None]:
    """Return the rows to train on, and those to score on unless separate test rows are used."""
    train, scored = np.arange(len(labels)), None
    if not has_test:
        # A benchmark's test rows are the same for every seed, so tuning never meets them.
        rng = generator(0 if data.name else seed, "test")
        train, scored = hold_out(labels, data.test_fraction, rng)
    if data.validation_fraction:
        kept, held = hold_out(labels[train], data.validation_fraction, generator(seed, "validate"))
        train, scored = train[kept], train[held]
    if data.limit and data.limit < len(train):
        train = np.sort(generator(seed, "limit").choice(train, data.limit, replace=False))
    return train, scored


def _built_in(name: str, data: DataSettings, seed: int) -> Pool:
    loaded = load_built_in(name, data.path, data.download)
    images, labels = loaded.train
    train, scored = _split(labels, data, loaded.test is not None, seed)
    test = loaded.test if loaded.test and scored is None else (images[scored], labels[scored])
    return Pool(
        classes=loaded.classes,
        encoder=ImageEncoder(column="image", shape=images.shape[1:]),
        features=images[train],
        labels=labels[train],
        truth=labels[train],
        rows=train,
        test_features=test[0],
        test_labels=test[1],
        mirrors=DATA_SETS[name].mirrors,
    )


def _own(path: str, label: str, data: DataSettings, seed: int, notes: list[str]) -> Pool:
    table = read_table(path, "data.path", label)
    keys = {"data.label": label, "data.true-label": data.true_label, "data.site": data.site}
    roles = {key: table.column(wanted, key) for key, wanted in keys.items() if wanted}
    if roles.get("data.site") == roles["data.label"]:
        raise InputError("data.site and data.label name the same column.")
    reserved = {*roles.values(), *(table.column(name, "data.drop") for name in data.drop)}

    given = label_names(table, roles["data.label"])
    classes = find_classes(given, roles["data.label"], notes)
    known = list(classes)
    labels = class_numbers(given, known)
    scoring_key = "data.true-label" if data.true_label else "data.label"
    truth = class_numbers(label_names(table, roles[scoring_key]), known)

    train, scored = _split(labels, data, data.test is not None, seed)
    if data.test and scored is None:
        test = read_table(data.test, "data.test", label)
        column = test.column(roles[scoring_key], scoring_key)
        test_labels = class_numbers(label_names(test, column), known)
    else:
        assert scored is not None
        test, test_labels = table.take(scored), truth[scored]
    scorable = np.flatnonzero(test_labels != NO_LABEL)
    if len(scorable) < len(test):
        notes.append(f"{len(test) - len(scorable):,} test rows have no label and are not scored.")
    if unseen := np.setdiff1d(test_labels[scorable], labels[train]).tolist():
        listed = some(repr(known[number]) for number in unseen)
        notes.append(f"In the test rows but in no training row, so never predicted: {listed}.")

    several_files = len(set(table.files)) > 1
    table = table.take(train)
    encoder = fit_encoder(table, [name for name in table.cells if name not in reserved], notes)
    return Pool(
        classes=classes,
        encoder=encoder,
        features=encoder.encode(table),
        labels=labels[train],
        truth=truth[train] if data.true_label else None,
        rows=table.rows,
        test_features=encoder.encode(test.take(scorable)),
        test_labels=test_labels[scorable],
        files=table.files if several_files else None,
        sites=_site_names(table, roles["data.site"]) if data.site else None,
    )


def _site_names(table: Table, column: str) -> NDArray[np.str_]:
    # Unlike a label, a site cannot be missing, so "NA" is a name here.
    tidy = label_names(table, column)
    raw = table.cells[column].astype("string").fillna("").str.strip()
    sites = np.asarray(tidy.where(tidy != "", raw), dtype=np.str_)
    if (sites == "").any():
        raise InputError(f"{table.place(int((sites == '').argmax()))}: {column!r} names no site.")
    return sites
