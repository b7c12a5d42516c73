"""Load the data that the settings name, and set the test rows aside."""

from fedsift.config.schema import Config, DataSettings
from fedsift.data.arrays import ArrayData
from fedsift.data.built_in import DATA_SETS, load_built_in
from fedsift.data.encoders import ImageEncoder, MatrixEncoder
from fedsift.data.evidence import from_labels
from fedsift.data.mat_file import read_mat
from fedsift.data.npz_file import read_npz
from fedsift.data.paths import one_file
from fedsift.data.reading import Frames
from fedsift.sim import splits
from fedsift.sim.from_arrays import graph_pool, matrix_pool
from fedsift.sim.from_tables import cells_of, like_public, read_rows, table_pool
from fedsift.sim.pool import Agreed, Pool


def load_pool(
    config: Config, frames: Frames | None, notes: list[str], agreed: Agreed | None
) -> Pool:
    """Read and check the data. What the user should know about it is added to ``notes``."""
    data = config.data
    if data.name:
        return _built_in(data.name, config)
    if not data.is_table():
        return array_pool(read_arrays(data, notes), config, notes)
    table = read_rows(data, frames, notes)
    table = like_public(table, agreed.layout, data, notes) if agreed else table
    cells = cells_of(table, data, notes)
    return table_pool(cells, config, frames, notes, agreed.classes if agreed else None)


def read_arrays(data: DataSettings, notes: list[str]) -> ArrayData:
    path = one_file(str(data.path), "data.path")
    if data.suffix() == ".mat":
        return read_mat(path, data.label, data.true_label)
    return read_npz(path, data.label, data.true_label, notes)


def array_pool(file: ArrayData, config: Config, notes: list[str]) -> Pool:
    if file.graph is None:
        return matrix_pool(file, config, notes)
    encoder = MatrixEncoder(width=file.features.shape[1])
    return graph_pool(file, encoder, config.data, config.seed, notes)


def _built_in(name: str, config: Config) -> Pool:
    data = config.data
    loaded = load_built_in(name, str(data.path or ""), data.download)
    images, labels = loaded.train
    own = loaded.test and splits.everything(len(labels))
    split = splits.split_rows(labels, data, config.seed, own)
    test = images[split.test], labels[split.test]
    test = loaded.test if loaded.test and not data.validation_fraction else test
    rows = splits.audited(split, len(labels), config.audit.all_rows)
    labels = labels[rows]
    return Pool(
        classes=loaded.classes,
        encoder=ImageEncoder(column="image", shape=images.shape[1:]),
        features=images[rows],
        evidence=from_labels(labels, len(loaded.classes)),
        strata=labels,
        truth=labels,
        rows=rows,
        trained=len(split.train),
        test_features=test[0],
        test_labels=test[1],
        mirrors=DATA_SETS[name].mirrors,
    )
