"""Load the data that the settings name, and set the test rows aside."""

from fedsift.config.schema import DataSettings
from fedsift.data.built_in import DATA_SETS, load_built_in
from fedsift.data.encoders import ImageEncoder, MatrixEncoder
from fedsift.data.evidence import from_labels
from fedsift.data.mat_file import read_mat
from fedsift.data.npz_file import read_npz
from fedsift.data.tables import one_file
from fedsift.sim import splits
from fedsift.sim.from_arrays import graph_pool, matrix_pool
from fedsift.sim.from_tables import table_pool
from fedsift.sim.pool import Pool


def load_pool(data: DataSettings, seed: int, notes: list[str]) -> Pool:
    """Read and check the data. What the user should know about it is added to ``notes``."""
    if data.name:
        return _built_in(data.name, data, seed)
    assert data.path  # `parse` has made sure of it
    if data.suffix() == ".mat":
        file = read_mat(one_file(data.path, "data.path"), data.label, data.true_label)
        return matrix_pool(file, data, seed, notes)
    if data.suffix() == ".npz":
        file = read_npz(one_file(data.path, "data.path"), data.label, data.true_label, notes)
        return graph_pool(file, MatrixEncoder(width=file.features.shape[1]), data, seed, notes)
    assert data.label
    return table_pool(data.path, data.label, data, seed, notes)


def _built_in(name: str, data: DataSettings, seed: int) -> Pool:
    loaded = load_built_in(name, data.path, data.download)
    images, labels = loaded.train
    split = splits.split_rows(labels, data, seed, loaded.test and splits.everything(len(labels)))
    test = images[split.test], labels[split.test]
    test = loaded.test if loaded.test and not data.validation_fraction else test
    labels = labels[split.train]
    return Pool(
        classes=loaded.classes,
        encoder=ImageEncoder(column="image", shape=images.shape[1:]),
        features=images[split.train],
        evidence=from_labels(labels, len(loaded.classes)),
        strata=labels,
        truth=labels,
        rows=split.train,
        test_features=test[0],
        test_labels=test[1],
        mirrors=DATA_SETS[name].mirrors,
    )
