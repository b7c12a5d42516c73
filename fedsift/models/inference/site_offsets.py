"""Find each row's site, and the offsets that a model adds to the logits at that site."""

import re
from collections.abc import Iterable, Mapping

import numpy as np
import pandas as pd

from fedsift.core.arrays import Indices
from fedsift.core.errors import some
from fedsift.core.notes import add_note
from fedsift.data.array_types import Names, Values
from fedsift.data.cells import folded, tidy
from fedsift.data.paths import site_names
from fedsift.data.tables import Part, Table, name_cells
from fedsift.models.spec import ModelSpec

SiteOffsets = Mapping[str, list[float]]
"""By site, the C numbers that are added to the logits after the temperature."""

# The names that `data.readers.python_objects` gives to data frames that have none.
_NUMBERED_FRAME = re.compile(r"table(-\d+)?")


def site_column(table: Table, spec: ModelSpec) -> str | None:
    """Return the table's column that is the run's site column, whatever its case and spacing."""
    if spec.site_column is None or spec.site_column in table.columns:
        return spec.site_column
    for name in table.columns:
        if folded(name) == folded(spec.site_column) and name not in spec.layout:
            return name
    return None


def sites_of_rows(table: Table, spec: ModelSpec) -> Names:
    """Return the name that each row gives for its site, or "" if it gives none.

    The name is in the run's site column. Where each of the run's files was a site, it is the name
    of the row's file, or the key of its data frame.
    """
    column = site_column(table, spec)
    if column:
        codes, written = pd.factorize(name_cells(table, column), use_na_sentinel=False)
        return np.asarray(tidy(pd.Series(written)).to_numpy(object)[codes])
    if spec.files_are_sites:
        names = site_names({part.name: part.is_file for part in table.parts})
        return np.array(names, object)[table.part_numbers]
    return np.full(len(table), "", object)


def site_numbers(sites: Names, known: Iterable[str]) -> Indices:
    """Return the place of each of n names among the ``known`` sites, or -1.

    As in training, a name's case and spacing do not count.
    """
    places = {name: place for place, name in enumerate(known)}
    folded_places = {folded(name): place for name, place in places.items()}
    codes, names = pd.factorize(sites)
    numbers = [places.get(name, folded_places.get(folded(name), -1)) for name in names]
    return np.asarray(np.array(numbers, np.int64)[codes])


def offsets_of_rows(sites: Names, offsets: SiteOffsets) -> Values:
    """Return the n × C offsets for rows at these n sites, with zeros for a site that has none.

    At least one site must have ``offsets``.
    """
    by_site = np.array(list(offsets.values()), np.float64)
    numbers = site_numbers(sites, offsets)
    return np.where(numbers[:, None] >= 0, by_site[numbers], 0)


def offsets_of_new_rows(table: Table, spec: ModelSpec) -> Values:
    """Return the n × C offsets of rows that are to be predicted, and note any unknown site."""
    if spec.site is not None:
        return offsets_of_rows(np.full(len(table), spec.site, object), spec.site_offsets)
    sites = sites_of_rows(table, spec)
    has_column = site_column(table, spec) is not None
    if not has_column:  # a frame's place in a list says nothing of its site
        unnamed = np.array([_is_unnamed(part) for part in table.parts])
        sites = np.where(unnamed[table.part_numbers], "", sites)
    has_no_offsets = site_numbers(sites, spec.site_offsets) < 0
    unknown = sites[has_no_offsets & (sites != "")]
    if has_column and len(unknown):
        add_note(
            f"The model does not know the site of {len(unknown):,} row(s): "
            f"{some(map(repr, pd.unique(unknown)))}. They are predicted without a site's offsets."
        )
    return offsets_of_rows(sites, spec.site_offsets)


def _is_unnamed(part: Part) -> bool:
    is_frame = not (part.is_file or part.is_folder)
    return is_frame and _NUMBERED_FRAME.fullmatch(part.name) is not None
