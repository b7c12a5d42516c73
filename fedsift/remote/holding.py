"""A deployed site's own data, read as far as the terms of a run allow."""

import os
from functools import cached_property
from pathlib import Path

import numpy as np

from fedsift.config.parse import parse
from fedsift.config.schema import AT_SITES, Config
from fedsift.data.arrays import ArrayData
from fedsift.data.labels import check_class_count, count_labels, in_order, label_names
from fedsift.data.tables import Indices, Table
from fedsift.errors import InputError
from fedsift.models.device import choose_device
from fedsift.models.frozen import Frozen
from fedsift.remote.terms import Columns, Terms
from fedsift.sim.encoding import encoded, through_frozen
from fedsift.sim.from_tables import cells_of, like_public, read_rows, table_pool
from fedsift.sim.loading import array_pool, read_arrays
from fedsift.sim.pool import Cells, Pool
from fedsift.sim.sites import Population, populate


class Holding:
    """Each stage is worked out once, when the terms have come far enough and a task needs it."""

    def __init__(self, name: str, data: str, folder: Path, terms: Terms) -> None:
        self.name = name
        self.terms = terms
        self.config = _localised(parse(terms.given), data, folder)
        self._notes: list[str] = []

    def new_notes(self) -> list[str]:
        """Notes name files and rows, so they are for the site's own log."""
        notes, self._notes = self._notes, []
        return notes

    @cached_property
    def table(self) -> Table:
        return read_rows(self.config.data, None, self._notes)

    @cached_property
    def arrays(self) -> ArrayData:
        return read_arrays(self.config.data, self._notes)

    @cached_property
    def cells(self) -> Cells:
        data, layout = self.config.data, self.terms.agreed.layout
        if self.config.privacy.public:  # otherwise the server has compared the sites' headers
            return cells_of(like_public(self.table, layout, data, self._notes), data, self._notes)
        return cells_of(self.table.laid_out(layout), data, self._notes)

    def columns(self) -> Columns:
        cells, label = self.cells, self.cells.roles["data.label"]
        counts = count_labels(label_names(cells.table, label))
        check_class_count(len(counts), counts.total(), label)  # else it would send a row's values
        unused = list(cells.roles.values())
        return Columns(
            features=cells.columns, keep=cells.keep, unused=unused, image=cells.image, labels=counts
        )

    @cached_property
    def bare(self) -> Pool:
        """The rows and their labels, without features."""
        classes = self.terms.agreed.classes
        if not self.config.data.is_table():
            return array_pool(self.arrays.among(classes), self.config, self._notes)
        return table_pool(self.cells, self.config, None, self._notes, classes, self.name)

    @property
    def rows(self) -> Indices:
        return np.arange(len(self.bare.rows))

    @cached_property
    def frozen(self) -> Frozen | None:
        return Frozen.of(self.config, self.config.device)

    @cached_property
    def pool(self) -> Pool:
        assert self.terms.agreed.encoder
        encoder = through_frozen(self.terms.agreed.encoder, self.frozen, self.config)
        return encoded(self.bare, {self.name: self.rows}, encoder, self.frozen)

    @cached_property
    def population(self) -> Population:
        everyone = in_order(self.config.sites.names or ())
        return populate(self.pool, {self.name: self.rows}, everyone, self.config, self._notes)


def _localised(config: Config, data: str, folder: Path) -> Config:
    """Put the site's own paths and device in place of the server's."""
    wanted = config.data
    if not wanted.is_deployed():
        raise InputError("The server asks for data of its own choice.")
    own = {
        key: str(folder / path.removeprefix(AT_SITES))
        for key in ("edges", "decisions")
        if (path := getattr(wanted, key))
    }
    if not wanted.is_table() and os.path.isdir(data):  # noqa: PTH112
        data = str(next(iter(sorted(Path(data).glob(f"*{wanted.suffix()}"))), data))
    settings = wanted.model_copy(update=own | {"path": data})
    if settings.is_table() != wanted.is_table() or settings.is_graph() != wanted.is_graph():
        raise InputError(f"data.path is {wanted.path}, but {data} is of another kind.")
    return config.model_copy(update={"data": settings, "device": choose_device(config.device)})
