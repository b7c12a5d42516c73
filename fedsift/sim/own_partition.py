"""A partition of the user's own: lists of row numbers, or a partitioner from flwr-datasets."""

import copy
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from fedsift.config import user_code
from fedsift.config.schema import IN_MEMORY
from fedsift.core.errors import InputError
from fedsift.core.evidence import NO_LABEL
from fedsift.data.dataset import Dataset
from fedsift.data.paths import one_file
from fedsift.data.readers.python_objects import Frames, from_python
from fedsift.data.tables import Indices

_KEY = "sites.partition"
UNUSED = -1


def own_owners(
    name: str, dataset: Dataset, frames: Frames | None
) -> tuple[Indices, list[str] | int]:
    """Return the number of each first row's site, or `UNUSED`; and the sites' names or count."""
    owners, sites = _owners_and_sites(_given(name, frames), dataset)
    if dataset.decisions:
        decided = dataset.decisions.answers[: len(owners)] != NO_LABEL
        if unused := int((decided & (owners == UNUSED)).sum()):
            raise InputError(
                f"{_KEY}: {unused:,} decided rows are at no site, so their decisions would be "
                "lost. Give them a site, or clear those decisions."
            )
    return owners, sites


def _owners_and_sites(given: Any, dataset: Dataset) -> tuple[Indices, list[str] | int]:
    if hasattr(given, "load_partition"):
        parts = _by_partitioner(given, dataset)
        return _owners(parts, dataset.trained), len(parts)
    if isinstance(given, str) or not hasattr(given, "__len__") or not len(given):
        raise InputError(f"{_KEY}: expected a partitioner, or a list of row numbers for each site.")
    parts = list(given.values() if isinstance(given, Mapping) else given)
    places = dataset.cells.table.picked if dataset.cells else dataset.rows
    names = list(map(str, given)) if isinstance(given, Mapping) else len(parts)
    return _owners(parts, dataset.source_rows)[places], names


def _given(name: str, frames: Frames | None) -> Any:
    if name.startswith(IN_MEMORY):
        return from_python(frames, _KEY, name)
    if user_code.is_reference(name):
        return user_code.value_of(_KEY, name)
    try:
        return json.loads(one_file(name, _KEY).read_bytes())
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{_KEY}: {name} is not valid JSON ({error}).") from None


def _owners(parts: list[Any], rows: int) -> Indices:
    owners = np.full(rows, UNUSED)
    for site, part in enumerate(parts):
        numbers = np.asarray(
            part if hasattr(part, "shape") or np.isscalar(part) else list(part or ())
        )
        if numbers.ndim != 1 or (numbers.size and numbers.dtype.kind not in "iu"):
            raise InputError(f"{_KEY}: part {site} is no list of whole row numbers.")
        numbers = numbers.astype(np.int64)
        for row in numbers[(numbers < 0) | (numbers >= rows)][:1]:
            raise InputError(
                f"{_KEY}: part {site} has row {row}, but they go from 0 to {rows - 1}."
            )
        for row in numbers[owners[numbers] != UNUSED][:1]:
            raise InputError(f"{_KEY}: row {row} is in parts {owners[row]} and {site}.")
        owners[numbers] = site
    return owners


def _by_partitioner(partitioner: Any, dataset: Dataset) -> list[Any]:
    """It gets the training rows' numbers, and the column that it goes by."""
    import datasets  # which flwr-datasets brings

    if partitioner.is_dataset_assigned():
        raise InputError(f"{_KEY}: this partitioner has a data set already. Give a new one.")
    trained, by = np.arange(dataset.trained), getattr(partitioner, "_partition_by", "label")
    values: Any = dataset.strata[trained]
    if (cells := dataset.cells) and by not in ("label", cells.roles["data.label"]):
        values = cells.table.take(trained).cells(cells.table.named(by, _KEY)).tolist()
    try:
        partitioner = copy.deepcopy(partitioner)  # a data set can be assigned only once
        partitioner.dataset = datasets.Dataset.from_dict({by: values, "fedsift row": trained})
        parts = map(partitioner.load_partition, range(partitioner.num_partitions))
        return [part["fedsift row"][:] for part in parts]
    except ValueError as error:
        raise InputError(f"{_KEY}: {error}") from error
