"""The built-in data sets: scikit-learn's digits, and published sets from their own files."""

import gzip
import pickletools
import socket
import zipfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
from filelock import FileLock

from fedsift.core.downloads import before_download
from fedsift.core.errors import InputError, nearest
from fedsift.core.evidence import Labels
from fedsift.data.built_in import published
from fedsift.data.images.decoding import lazily
from fedsift.data.paths import cache_folder
from fedsift.data.site_data import Features

Images = tuple[Features, Labels]

_NUMERALS = tuple("0123456789")
_SILENCE_SECONDS = 60  # after which a download is given up
_LOCK_SECONDS = 3600  # for another process that is fetching the same set


@dataclass(frozen=True)
class Loaded:
    classes: list[str]
    train: Images
    test: Images | None
    truth: Labels | None = None  # of the training rows of a ``noisy`` set, if it is known


@dataclass(frozen=True)
class BuiltIn:
    summary: str
    read: Callable[[Path], Loaded | published.Listing]
    torchvision: str = ""  # the class that downloads it, if any does
    subfolder: str = ""  # where that class puts the files
    mirrors: bool = False  # whether a mirror image has the same class
    noisy: bool = False  # whether its training labels are known to be wrong
    side: int = 0  # at which its image files are read
    needs: str = ""  # what only its authors hand out


def _digits(_: Path) -> Loaded:
    """Read the file of `sklearn.datasets.load_digits`, whose import takes half a second."""
    path = distribution("scikit-learn").locate_file("sklearn/datasets/data/digits.csv.gz")
    table = np.loadtxt(str(path), np.int64, delimiter=",")
    images = (table[:, :-1].reshape(-1, 1, 8, 8) * (255 / 16)).round().astype(np.uint8)
    return Loaded(list(_NUMERALS), (images, table[:, -1].copy()), None)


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


def _literals(pickled: bytes) -> list[str | bytes | int]:
    """Return the strings and integers in a pickle, in order, without running any of it."""
    kinds = ("STRING", "UNICODE", "BYTES", "BYTEARRAY", "BININT")
    return [
        bytes(value) if isinstance(value, bytearray) else value
        for code, value, _ in pickletools.genops(pickled)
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
        literals = _literals((folder / name).read_bytes())
        pixels = max((value for value in literals if not isinstance(value, int)), key=len)
        raw = pixels.encode("latin-1") if isinstance(pixels, str) else pixels
        images = np.frombuffer(raw, np.uint8).reshape(-1, 3, 32, 32)
        batches.append((images, np.array(_after(f"{prefix}labels", len(images), literals), "i8")))
    names = _after(f"{prefix}label_names", classes, _literals((folder / files[-1]).read_bytes()))
    images, labels = (np.concatenate(parts) for parts in zip(*batches[:-1], strict=True))
    decoded = [name.decode() if isinstance(name, bytes) else str(name) for name in names]
    return Loaded(decoded, (images, labels), batches[-1])


def _cifar100n(folder: Path) -> Loaded:
    """Wei et al. (ICLR 2022). Their file is a pickle of arrays, read here without running it."""
    loaded, path = _cifar100(folder / "cifar-100-python"), folder / "CIFAR-100_human.pt"
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            content = archive.read(archive.namelist()[0].partition("/")[0] + "/data.pkl")
    else:  # torch.save's older format starts with three short pickles
        with path.open("rb") as file:
            for _ in range(3):
                list(pickletools.genops(file))
            content = file.read()
    (images, truth), literals = loaded.train, _literals(content)

    def labels(key: str) -> Labels:
        later = (v for v in _after(key, len(literals), literals) if not isinstance(v, int))
        for raw in (v.encode("latin-1") if isinstance(v, str) else v for v in later):
            if len(raw) in (4 * len(truth), 8 * len(truth)):
                return np.frombuffer(raw, f"<i{len(raw) // len(truth)}").astype(np.int64)
        raise ValueError(f"{path.name} has no {len(truth):,} labels under {key!r}")

    if (labels("clean_label") != truth).any():
        raise ValueError(f"{path.name} is not in the order of these images")
    return replace(loaded, train=(images, labels("noisy_label")), truth=truth)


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
    "cifar100n": BuiltIn(
        "CIFAR-100 with people's labels, 40% of them wrong.",
        _cifar100n,
        mirrors=True,
        noisy=True,
        needs="cifar-100-python/ and CIFAR-100_human.pt",
    ),
    "clothing1m": BuiltIn(
        "A million garments, labelled by the text around them.",
        published.clothing1m,
        mirrors=True,
        noisy=True,
        side=224,
        needs="images/ and the lists, such as noisy_label_kv.txt",
    ),
    "raf-db": BuiltIn(
        "Faces, in 7 expressions.",
        published.raf_db,
        subfolder="basic",
        mirrors=True,
        side=100,
        needs="EmoLabel/ and Image/aligned/",
    ),
    "affectnet": BuiltIn(
        "Faces, in 8 expressions.",
        published.affectnet,
        mirrors=True,
        side=224,
        needs="train_set/ and val_set/, each with images/ and annotations/",
    ),
}


def load_built_in(name: str, path: str | None, download: bool, side: int | None = None) -> Loaded:
    """Read a set from ``path``, or else from the cache or from where Debian installs it."""
    if name not in DATA_SETS:
        raise InputError(f"data.name: {name!r} is unknown. {nearest(name, DATA_SETS)}")
    source = DATA_SETS[name]
    if side and not source.side:
        raise InputError(f"data.image-size is for image files, and {name} has none.")
    source = replace(source, side=side or source.side)
    if path and not (source.torchvision or source.needs):
        raise InputError(f"data.name={name} has no files. Leave data.name out to read data.path.")
    root = Path(path) if path else cache_folder()
    folders = [root / source.subfolder, root if path else Path("/usr/share/datasets") / name]
    for folder in folders:
        if loaded := _read(source, folder):
            return loaded
    if source.needs:
        raise InputError(
            f"data.name: {name} is not in {root}. Get it from its authors, and set data.path to "
            f"the folder with {source.needs}."
        )
    if download:
        before_download(name)
        try:
            with FileLock(root / f".{name}.lock", _LOCK_SECONDS):  # a sweep's cells all ask at once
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
        if not isinstance(loaded := source.read(folder), Loaded):
            classes, *parts = loaded
            shape = 3, source.side, source.side
            train, test = ((lazily(files, shape), labels) for files, labels in parts)
            loaded = Loaded(classes, train, test)
        for images, labels in filter(None, (loaded.train, loaded.test)):
            if len(images) != len(labels) or not 0 <= labels.min() <= labels.max() < len(
                loaded.classes
            ):
                raise ValueError("the labels do not match the images")
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (
        OSError,
        EOFError,
        IndexError,
        KeyError,
        ValueError,
        zlib.error,
        zipfile.BadZipFile,
    ) as error:
        raise InputError(f"data.name: the files in {folder} are damaged ({error}).") from None
    return loaded


def _download(source: BuiltIn, root: Path) -> None:
    from torchvision import datasets
    from torchvision.datasets.utils import download_and_extract_archive

    kind = getattr(datasets, source.torchvision)
    timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(timeout or _SILENCE_SECONDS)  # torchvision takes none of its own
    try:
        if issubclass(kind, datasets.CIFAR10):  # its constructor would unpickle the batches
            download_and_extract_archive(kind.url, root, filename=kind.filename, md5=kind.tgz_md5)
        elif kind is datasets.SVHN:
            for split in ("train", "test"):
                kind(root, split, download=True)
        else:
            kind(root, download=True)
    finally:
        socket.setdefaulttimeout(timeout)
