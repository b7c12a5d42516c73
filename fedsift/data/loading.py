"""Load a built-in set or a file of arrays, and set the test rows aside."""

from fedsift.config.schema import Config, DataSettings
from fedsift.core.evidence import from_labels
from fedsift.data import splits
from fedsift.data.arrays import ArrayData
from fedsift.data.built_in import load_built_in
from fedsift.data.dataset import Dataset
from fedsift.data.from_arrays import graph_dataset, matrix_dataset
from fedsift.data.mat_file import read_mat
from fedsift.data.npz_file import read_npz
from fedsift.data.paths import one_file


def read_arrays(data: DataSettings, notes: list[str]) -> ArrayData:
    path = one_file(str(data.path), "data.path")
    if data.suffix() == ".mat":
        return read_mat(path, data.label, data.true_label)
    return read_npz(path, data.label, data.true_label, notes)


def array_dataset(file: ArrayData, config: Config, notes: list[str]) -> Dataset:
    if file.graph is None:
        return matrix_dataset(file, config, notes)
    return graph_dataset(file, config.data, config.seed, notes)


def built_in_dataset(name: str, config: Config) -> Dataset:
    data = config.data
    loaded = load_built_in(name, str(data.path or ""), data.download)
    images, labels = loaded.train
    own = loaded.test and splits.everything(len(labels))
    split = splits.split_rows(labels, data, config.seed, own)
    test = images[split.test], labels[split.test]
    test = loaded.test if loaded.test and not data.validation_fraction else test
    rows = splits.audited(split, len(labels), config.audit.all_rows)
    labels = labels[rows]
    return Dataset(
        classes=loaded.classes,
        features=images[rows],
        evidence=from_labels(labels, len(loaded.classes)),
        strata=labels,
        truth=labels,
        rows=rows,
        trained=len(split.train),
        test_features=test[0],
        test_labels=test[1],
    )
