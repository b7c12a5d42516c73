"""A site's data on its way through `fedsift.data.pipeline`, between the server's questions."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from fedsift.config.schema import Config
from fedsift.core.arrays import Indices
from fedsift.data import pipeline
from fedsift.data.columns.encoders import Encoder, MatrixEncoder
from fedsift.data.dataset import DataSchema, Dataset, LabelledRows, TableSource
from fedsift.data.readers.python_objects import Frames
from fedsift.data.site_data import SiteData
from fedsift.data.tables import Table
from fedsift.models.inference.frozen import FrozenEncoder

SiteRows = Mapping[str, Indices]
"""Each site's places in a `Dataset`. A site's training rows come first."""


class LocalDataset:
    """The data that one process reads: that of one site, or of all sites of a simulation.

    Each method runs the pipeline up to one step, and keeps the result for later calls. So a site
    reads its files once while a run is opened, and one that has restarted catches up from the
    schema that comes with the next request. The first schema that reaches a step decides it.

    Args:
        config: The settings by which the data is read, before the data has chosen any default.
        frozen: The network of ``model.backbone``, if there is one.
        site: The site that holds all the rows. A simulation gives none, and shares them out.
        frames: The objects that the user gave from Python.
        table: ``data.path``, if it has been read already.
    """

    def __init__(
        self,
        config: Config,
        frozen: FrozenEncoder | None,
        site: str | None = None,
        frames: Frames | None = None,
        table: Table | None = None,
    ) -> None:
        self.config = config
        self.frozen = frozen
        self.site = site
        self.frames = frames
        self._source: Table | LabelledRows | None = table
        self._laid_out: TableSource | None = None
        self._split: Dataset | None = None
        self._site_rows: SiteRows | None = None
        self._encoded: Dataset | None = None
        self._sites: dict[str, SiteData] | None = None

    def read(self) -> Table | LabelledRows:
        """Return the table or the arrays, as they were read."""
        if self._source is None:
            self._source = pipeline.read(self.config, self.frames)
        return self._source

    def laid_out(self, schema: DataSchema) -> TableSource:
        """Return the table under the schema's layout, with the part that each column plays."""
        if self._laid_out is None:
            table = self.read()
            assert isinstance(table, Table)
            self._laid_out = pipeline.lay_out(table, schema.layout, self.config)
        return self._laid_out

    def split(self, schema: DataSchema) -> Dataset:
        """Return the rows, labelled by the schema's classes and split, but not yet encoded."""
        if self._split is None:
            self._split = self._label_and_split(schema)
        return self._split

    def site_rows(self, schema: DataSchema) -> SiteRows:
        """Return each site's places in the result of `split`."""
        if self._site_rows is None:
            self._site_rows = self._share(self.split(schema))
        return self._site_rows

    def encoded(self, schema: DataSchema) -> Dataset:
        """Return the result of `split`, with the features that the schema's encoder makes."""
        if self._encoded is None:
            assert schema.encoder
            dataset = self.split(schema)
            site_rows = self.site_rows(schema).values()
            self._prepare_frozen(dataset, schema.encoder)
            self._encoded = pipeline.encode(
                dataset, schema.encoder, site_rows, self.config, self.frozen
            )
        return self._encoded

    def sites(self, schema: DataSchema) -> dict[str, SiteData]:
        """Return what each site trains on, which has no true labels."""
        if self._sites is None:
            self._sites = self._make_sites(self.encoded(schema), self.site_rows(schema))
        return self._sites

    def _prepare_frozen(self, dataset: Dataset, encoder: Encoder) -> None:
        if self.frozen and not isinstance(encoder, MatrixEncoder):
            self.frozen.suit_images(encoder, self.config.model.resolution)
            self.frozen.expect((len(dataset.rows) + len(dataset.test_labels)) * encoder.passes())

    # `sim.dataset.NoisyDataset` overrides the three methods below.

    def _label_and_split(self, schema: DataSchema) -> Dataset:
        source = self.read()
        if isinstance(source, Table):
            unlabelled: TableSource | LabelledRows = self.laid_out(schema)
        else:
            unlabelled = source
            self._source = None  # the split copies the features, which should not be held twice
        rows = pipeline.label(unlabelled, schema.classes, self.config, self.frames, self.site)
        return pipeline.split(rows, self.config, self.frames, self.site)

    def _share(self, dataset: Dataset) -> SiteRows:
        assert self.site
        return {self.site: np.arange(len(dataset.rows))}

    def _make_sites(self, dataset: Dataset, site_rows: SiteRows) -> dict[str, SiteData]:
        return {name: dataset.site(name, places) for name, places in site_rows.items()}


@dataclass(frozen=True)
class DataContext:
    """The context in which a task of `server.opening_tasks` runs: the data, and the site's name."""

    dataset: LocalDataset
    site: str

    def training_rows(self, schema: DataSchema) -> tuple[Dataset, Indices]:
        """Return the process's split rows, and the places of those that train at this site."""
        rows = self.dataset.split(schema)
        places = self.dataset.site_rows(schema)[self.site]
        return rows, places[places < rows.trained]

    def site_data(self, schema: DataSchema) -> SiteData:
        """Return this site's encoded rows."""
        return self.dataset.sites(schema)[self.site]
