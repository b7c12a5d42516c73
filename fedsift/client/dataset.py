"""A user's rows on their way from the files to the sites: read, labelled, split and encoded."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from fedsift.config.schema import Config
from fedsift.core.lazy_rows import LazyRows
from fedsift.data.arrays import ArrayData
from fedsift.data.columns.comparison import new_row_notes
from fedsift.data.columns.encoders import ImageEncoder, MatrixEncoder, TableEncoder, TensorEncoder
from fedsift.data.dataset import DataSchema, Dataset, TableSource
from fedsift.data.pipeline.from_arrays import array_dataset, built_in_dataset, read_arrays
from fedsift.data.pipeline.from_tables import like_public, table_dataset, table_source
from fedsift.data.readers.any_table import read_rows
from fedsift.data.readers.python_objects import Frames
from fedsift.data.site_data import SiteData
from fedsift.data.tables import Indices, Table
from fedsift.models.inference.frozen import Frozen


@dataclass
class LocalDataset:
    """The data that one process reads: one site's, or without ``site`` that of a simulation.

    Each stage is worked out once, when the agreed ``schema`` has come far enough for it.
    """

    config: Config
    frozen: Frozen | None
    notes: list[str]  # they name files and rows, so they stay in this process
    site: str | None = None
    frames: Frames | None = None
    schema: DataSchema = DataSchema()  # noqa: RUF009  (it is frozen)

    def given(self, schema: DataSchema) -> Self:
        self.schema = schema
        return self

    @cached_property
    def table(self) -> Table:
        return read_rows(self.config.data, self.frames, self.notes)

    @cached_property
    def arrays(self) -> ArrayData:
        return read_arrays(self.config.data, self.frames, self.notes)

    @cached_property
    def source(self) -> TableSource:
        """The table under the agreed layout, with the part that each column plays."""
        data, layout = self.config.data, self.schema.layout
        if self.config.privacy.public:  # otherwise the server has compared the sites' headers
            return table_source(like_public(self.table, layout, data, self.notes), data, self.notes)
        return table_source(self.table.laid_out(layout), data, self.notes)

    @cached_property
    def rows(self) -> Dataset:
        """The rows with their labels and their split. A table has no features yet."""
        config, classes = self.config, self.schema.classes
        if config.data.name:
            return built_in_dataset(config.data.name, config)
        if config.data.is_table():
            return table_dataset(self.source, config, self.frames, self.notes, classes, self.site)
        arrays = self.arrays.among(classes)
        del self.arrays  # so that the features are not held twice
        return array_dataset(arrays, config, self.notes)

    @cached_property
    def site_rows(self) -> Mapping[str, Indices]:
        """Each site's places among `rows`. Its training rows come first."""
        assert self.site
        return {self.site: np.arange(len(self.rows.rows))}

    @cached_property
    def encoded(self) -> Dataset:
        """`rows`, with the agreed encoder's features. Each site encodes its own."""
        rows, frozen, encoder = self.rows, self.frozen, self.schema.encoder
        if isinstance(encoder, MatrixEncoder):
            features, test = map(encoder.scaled, (rows.features, rows.test_features))
            return replace(rows, features=features, test_features=test)
        if not encoder:
            return rows
        if isinstance(encoder, ImageEncoder | TensorEncoder) and not frozen:
            return self._with_pixels(rows, encoder)
        if frozen:
            frozen.suit_images(encoder, self.config.model.resolution)
            frozen.expect((len(rows.rows) + len(rows.test_labels)) * encoder.passes())
        features = encoder.allocate(len(rows.rows))
        if cells := rows.cells:
            for own in self.site_rows.values():
                features[own] = encoder.encode(cells.table.take(own), frozen)
            test = encoder.encode(cells.test, frozen)
            if self.config.data.test and len(cells.test) and isinstance(encoder, TableEncoder):
                self.notes += new_row_notes(cells.test, encoder)
            cells.table.parsed.clear()
            cells.test.parsed.clear()
        else:
            assert isinstance(encoder, ImageEncoder)
            for own in self.site_rows.values():
                features[own] = encoder.encode_pictures(rows.features[own], frozen)
            test = encoder.encode_pictures(rows.test_features, frozen)
        return replace(rows, features=features, test_features=test)

    def _with_pixels(self, rows: Dataset, encoder: ImageEncoder | TensorEncoder) -> Dataset:
        both = rows.features, rows.test_features
        if cells := rows.cells:
            both = encoder.encode(cells.table), encoder.encode(cells.test)
            cells.table.parsed.clear()
        features, test = (f.held_if_small() if isinstance(f, LazyRows) else f for f in both)
        if isinstance(features, LazyRows) and not features.random:
            size = f"{features.nbytes / 2**30:,.1f} GiB"
            self.notes.append(f"The images would take {size}, so each is read when it is needed.")
        return replace(rows, features=features, test_features=test)

    @cached_property
    def sites(self) -> dict[str, SiteData]:
        return {name: self.encoded.site(name, own) for name, own in self.site_rows.items()}


@dataclass(frozen=True)
class DataContext:
    """What a task of `server.opening` is given at a site."""

    dataset: LocalDataset
    site: str

    def training_rows(self, schema: DataSchema) -> tuple[Dataset, Indices]:
        dataset = self.dataset.given(schema)
        rows, own = dataset.rows, dataset.site_rows[self.site]
        return rows, own[own < rows.trained]
