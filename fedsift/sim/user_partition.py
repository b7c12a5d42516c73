"""Read a user's partition: lists of row numbers, or a partitioner from flwr-datasets."""

import copy
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from fedsift.config import user_code
from fedsift.config.schema import IN_MEMORY
from fedsift.core.arrays import Indices
from fedsift.core.errors import InputError
from fedsift.core.evidence import NO_LABEL
from fedsift.data.array_types import Names
from fedsift.data.dataset import Dataset
from fedsift.data.paths import existing_file
from fedsift.data.readers.python_objects import Frames, from_python

_KEY = "sites.partition"

UNUSED = -1
"""Stands for the site of a row that is at none."""


def numbered_sites(count: int) -> list[str]:
    """Return names such as ``site-00``, padded with zeros so that they sort by number."""
    digits = len(str(count - 1))
    return [f"site-{number:0{digits}}" for number in range(count)]


def read_partition(name: str, dataset: Dataset, frames: Frames | None) -> tuple[Indices, list[str]]:
    """Read the partition that ``sites.partition`` names: a JSON file or a Python object.

    Returns:
        The number of each row's site, or `UNUSED`. From a partitioner, that covers only the
        training rows, which come first. Then the sites' names.

    Raises:
        InputError: The partition is malformed, or leaves out a row that has a decision.
    """
    owners, sites = _owners_and_sites(_load(name, frames), dataset)
    if dataset.decisions:
        is_decided = dataset.decisions.answers[: len(owners)] != NO_LABEL
        lost_count = int((is_decided & (owners == UNUSED)).sum())
        if lost_count:
            raise InputError(
                f"{_KEY}: {lost_count:,} decided rows are at no site, so their decisions would be "
                "lost. Give them a site, or clear those decisions."
            )
    return owners, sites


def listed_sites(name: str, rows: Indices, dataset: Dataset, frames: Frames | None) -> Names | None:
    """Return the site under which the user's partition lists each validation row.

    Args:
        name: The value of ``sites.partition``.
        rows: The rows' numbers in the source. For a table, ``dataset.cells`` has them instead.
        dataset: The split rows.
        frames: The objects that the user gave from Python, which may hold the partition.

    Returns:
        The sites' names, with "" for a row that is not listed. None for a partitioner, which sees
        only training rows.
    """
    partition = _load(name, frames)
    if hasattr(partition, "load_partition"):
        return None
    owners, names = _read_lists(partition, dataset.source_rows)
    if dataset.cells:
        rows = dataset.cells.test.positions
    return np.array([*names, ""], object)[owners[rows]]  # `UNUSED`, or -1, takes the last


def _owners_and_sites(partition: Any, dataset: Dataset) -> tuple[Indices, list[str]]:
    if hasattr(partition, "load_partition"):
        parts = _run_partitioner(partition, dataset)
        return _owners_from_parts(parts, dataset.trained), numbered_sites(len(parts))
    owners, names = _read_lists(partition, dataset.source_rows)
    # The user's numbers count the rows of the source, before they were split or limited.
    source_numbers = dataset.cells.table.positions if dataset.cells else dataset.rows
    return owners[source_numbers], names


def _read_lists(partition: Any, row_count: int) -> tuple[Indices, list[str]]:
    """Return the number of the site of each row of the source, and the sites' names."""
    if isinstance(partition, str) or not hasattr(partition, "__len__") or not len(partition):
        raise InputError(f"{_KEY}: expected a partitioner, or a list of row numbers for each site.")
    if isinstance(partition, Mapping):
        parts = list(partition.values())
        names = [str(name) for name in partition]
    else:
        parts = list(partition)
        names = numbered_sites(len(parts))
    return _owners_from_parts(parts, row_count), names


def _load(name: str, frames: Frames | None) -> Any:
    if name.startswith(IN_MEMORY):
        return from_python(frames, _KEY, name)
    if user_code.is_reference(name):
        return user_code.value_of(_KEY, name)
    try:
        return json.loads(existing_file(name, _KEY).read_bytes())
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{_KEY}: {name} is not valid JSON ({error}).") from None


def _owners_from_parts(parts: list[Any], row_count: int) -> Indices:
    """Turn each site's list of rows into each row's site."""
    owners = np.full(row_count, UNUSED)
    for site, part in enumerate(parts):
        rows = _row_numbers(part, site)
        out_of_range = rows[(rows < 0) | (rows >= row_count)]
        if len(out_of_range):
            row = out_of_range[0]
            raise InputError(
                f"{_KEY}: part {site} has row {row}, but they go from 0 to {row_count - 1}."
            )
        already_taken = rows[owners[rows] != UNUSED]
        if len(already_taken):
            row = already_taken[0]
            raise InputError(f"{_KEY}: row {row} is in parts {owners[row]} and {site}.")
        owners[rows] = site
    return owners


def _row_numbers(part: Any, site: int) -> Indices:
    """Return one site's rows as an array. They may come as any collection, or as None for none."""
    problem = f"{_KEY}: part {site} is no list of whole row numbers."
    try:
        if not (hasattr(part, "shape") or np.isscalar(part)):
            part = list(part or ())  # NumPy would take a set or a generator for a single object
        numbers = np.asarray(part)
    except (TypeError, ValueError):  # it is no collection, or holds lists of unequal length
        raise InputError(problem) from None
    if numbers.ndim != 1 or (numbers.size and numbers.dtype.kind not in "iu"):
        raise InputError(problem)
    return numbers.astype(np.int64)


def _run_partitioner(partitioner: Any, dataset: Dataset) -> list[Any]:
    """Return each site's training rows. The partitioner sees only the column that it goes by."""
    import datasets  # a dependency of flwr-datasets

    if partitioner.is_dataset_assigned():
        raise InputError(f"{_KEY}: this partitioner has a data set already. Give a new one.")
    rows = np.arange(dataset.trained)
    column = getattr(partitioner, "_partition_by", "label")
    values: Any = dataset.strata[rows]
    cells = dataset.cells
    if cells and column not in ("label", cells.roles["data.label"]):
        values = cells.table.take(rows).cells(cells.table.named(column, _KEY)).tolist()
    try:
        partitioner = copy.deepcopy(partitioner)  # a data set can be assigned only once
        partitioner.dataset = datasets.Dataset.from_dict({column: values, "fedsift row": rows})
        parts = map(partitioner.load_partition, range(partitioner.num_partitions))
        return [part["fedsift row"][:] for part in parts]
    except ValueError as error:
        raise InputError(f"{_KEY}: {error}") from error
