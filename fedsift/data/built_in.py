"""The built-in data sets: scikit-learn's digits, and torchvision's sets from their own files."""

import gzip
import pickletools
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from filelock import FileLock

from fedsift.core.errors import InputError, nearest
from fedsift.core.evidence import Labels
from fedsift.data.paths import cache_folder
from fedsift.data.site_data import Features

Images = tuple[Features, Labels]

_NUMERALS = tuple("0123456789")


@dataclass(frozen=True)
class Loaded:
    classes: list[str]
    train: Images
    test: Images | None


@dataclass(frozen=True)
class BuiltIn:
    summary: str
    read: Callable[[Path], Loaded]
    torchvision: str = ""  # the class that downloads it; none if it needs no files
    subfolder: str = ""  # where that class puts the files
    mirrors: bool = False  # whether a mirror image has the same class


def _digits(_: Path) -> Loaded:
    from sklearn.datasets import load_digits  # slow to import, and only needed here

    digits = load_digits()
    images = (digits.images[:, None] * (255 / 16)).round().astype(np.uint8)
    return Loaded(list(_NUMERALS), (images, digits.target.astype(np.int64)), None)


def _idx(path: Path) -> Features:
    packed = path.with_name(f"{path.name}.gz")
    raw = gzip.decompress(packed.read_bytes()) if packed.exists() else path.read_bytes()
    if raw[:3] != b"\0\0\x08":
        raise ValueError(f"{path.name} is not an IDX file of bytes")
    shape = np.frombuffer(raw, ">u4", count=raw[3], offset=4)
    return np.frombuffer(raw, np.uint8, offset=4 + 4 * raw[3]).reshape(shape)


def _mnist(classes: tuple[str, ...], folder: Path) -> Loaded:
    def read(split: str) -> Images:
        images = _idx(folder / f"{split}-images-idx3-ubyte")[:, None]
        return images, _idx(folder / f"{split}-labels-idx1-ubyte").astype(np.int64)

    return Loaded(list(classes), read("train"), read("t10k"))


def _literals(path: Path) -> list[str | bytes | int]:
    """Return the strings and integers in a pickle, in order, without running any of it."""
    kinds = ("STRING", "UNICODE", "BYTES", "BYTEARRAY", "BININT")
    return [
        bytes(value) if isinstance(value, bytearray) else value
        for code, value, _ in pickletools.genops(path.read_bytes())
        if value is not None and any(kind in code.name for kind in kinds)
    ]


def _after(key: str, count: int, literals: list[str | bytes | int]) -> list[str | bytes | int]:
    for place, value in enumerate(literals):
        if value in (key, key.encode()):
            return literals[place + 1 : place + 1 + count]
    raise ValueError(f"a file has no {key!r}")


def _cifar(prefix: str, classes: int, files: list[str], folder: Path) -> Loaded:
    """``files`` are the training batches, then the test batch, then the class names."""
    batches = []
    for name in files[:-1]:
        literals = _literals(folder / name)
        pixels = max((value for value in literals if not isinstance(value, int)), key=len)
        raw = pixels.encode("latin-1") if isinstance(pixels, str) else pixels
        images = np.frombuffer(raw, np.uint8).reshape(-1, 3, 32, 32)
        batches.append((images, np.array(_after(f"{prefix}labels", len(images), literals), "i8")))
    names = _after(f"{prefix}label_names", classes, _literals(folder / files[-1]))
    images, labels = (np.concatenate(parts) for parts in zip(*batches[:-1], strict=True))
    decoded = [name.decode() if isinstance(name, bytes) else str(name) for name in names]
    return Loaded(decoded, (images, labels), batches[-1])


def _svhn(folder: Path) -> Loaded:
    from scipy.io import loadmat

    train, test = (
        (file["X"].transpose(3, 2, 0, 1), file["y"].ravel().astype(np.int64) % 10)  # 10 means 0
        for file in (loadmat(str(folder / f"{split}_32x32.mat")) for split in ("train", "test"))
    )
    return Loaded(list(_NUMERALS), train, test)


_CLOTHES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)
_HIRAGANA = ("o", "ki", "su", "tsu", "na", "ha", "ma", "ya", "re", "wo")
_CIFAR10_FILES = [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch", "batches.meta"]
_cifar10 = partial(_cifar, "", 10, _CIFAR10_FILES)
_cifar100 = partial(_cifar, "fine_", 100, ["train", "test", "meta"])

DATA_SETS = {
    "digits": BuiltIn("1,797 handwritten digits of 8 × 8. Needs no download.", _digits),
    "mnist": BuiltIn("Digits, 28 × 28.", partial(_mnist, _NUMERALS), "MNIST", "MNIST/raw"),
    "fashion-mnist": BuiltIn(
        "Clothes, 28 × 28.", partial(_mnist, _CLOTHES), "FashionMNIST", "FashionMNIST/raw", True
    ),
    "kmnist": BuiltIn("Hiragana, 28 × 28.", partial(_mnist, _HIRAGANA), "KMNIST", "KMNIST/raw"),
    "cifar10": BuiltIn(
        "Photographs, 32 × 32, in 10 classes.", _cifar10, "CIFAR10", "cifar-10-batches-py", True
    ),
    "cifar100": BuiltIn(
        "Photographs, 32 × 32, in 100 classes.", _cifar100, "CIFAR100", "cifar-100-python", True
    ),
    "svhn": BuiltIn("House numbers, 32 × 32.", _svhn, "SVHN"),
}


def load_built_in(name: str, path: str | None, download: bool) -> Loaded:
    """Read a set from ``path``, or else from the cache or from where Debian installs it."""
    if name not in DATA_SETS:
        raise InputError(f"data.name: {name!r} is unknown. {nearest(name, DATA_SETS)}")
    source = DATA_SETS[name]
    if path and not source.torchvision:
        raise InputError(f"data.name={name} has no files. Leave data.name out to read data.path.")
    root = Path(path) if path else cache_folder()
    folders = [root / source.subfolder, root if path else Path("/usr/share/datasets") / name]
    for folder in folders:
        if loaded := _read(source, folder):
            return loaded
    if download:
        try:
            with FileLock(root / f".{name}.lock"):  # a sweep's cells all ask at once
                if not _read(source, folders[0]):
                    _download(source, root)
        except (OSError, RuntimeError) as error:
            raise InputError(f"data.download: could not fetch the files ({error}).") from None
        if loaded := _read(source, folders[0]):
            return loaded
    raise InputError(
        f"data.name: the files of {name} are not in {' or '.join(map(str, folders))}. "
        "Set data.path to their folder, or data.download=true to fetch them."
    )


def _read(source: BuiltIn, folder: Path) -> Loaded | None:
    try:
        loaded = source.read(folder)
        for images, labels in filter(None, (loaded.train, loaded.test)):
            if len(images) != len(labels) or labels.max() >= len(loaded.classes):
                raise ValueError("the labels do not match the images")
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, EOFError, IndexError, KeyError, ValueError, zlib.error) as error:
        raise InputError(f"data.name: the files in {folder} are damaged ({error}).") from None
    return loaded


def _download(source: BuiltIn, root: Path) -> None:
    from torchvision import datasets
    from torchvision.datasets.utils import download_and_extract_archive

    kind = getattr(datasets, source.torchvision)
    if issubclass(kind, datasets.CIFAR10):  # its constructor would unpickle the batches
        download_and_extract_archive(kind.url, root, filename=kind.filename, md5=kind.tgz_md5)
    elif kind is datasets.SVHN:
        for split in ("train", "test"):
            kind(root, split, download=True)
    else:
        kind(root, download=True)
