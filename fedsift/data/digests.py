"""Hashes of a run's data, by which a change to it is noticed."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields, is_dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from fedsift.config.schema import IN_MEMORY, DataSettings, as_tuple
from fedsift.core.arrays import MAX_FEATURE_BYTES
from fedsift.core.lazy_rows import LazyRows
from fedsift.data.paths import expand_paths
from fedsift.data.site_data import SiteData

_SITE_PREFIX = "the rows of "  # before a site's name, in the keys of `data_digests`
_SAMPLED_IMAGES = 1000


def data_digests(data: DataSettings, sites: dict[str, SiteData]) -> dict[str, str]:
    """Hash each file, and each site's rows, which may also come from folders and data frames.

    A run stores these, so how they are made must not change.

    Returns:
        SHA-256 digests, each under a phrase that names its file or its site's rows.
    """
    digests = {str(path): _file_digest(path) for path in _data_files(data)}
    for name, site in sites.items():
        digests[_SITE_PREFIX + name] = _rows_digest(site)
    return digests


def whole_digests(
    sites: Mapping[str, SiteData], known: Mapping[str, str] | None = None
) -> dict[str, str]:
    """Hash every field of each site, to see whether two processes hold the same data.

    Unlike `data_digests`, these are never stored, and may change with any release.

    Args:
        sites: The sites by their names, which are also the keys of the result.
        known: Their `data_digests`, if those are at hand. The features are then not read again.
    """
    digests = {}
    for name, site in sites.items():
        rows_digest = known[_SITE_PREFIX + name] if known else _rows_digest(site)
        stand_in: Any = (rows_digest, site.features.shape, site.features.dtype.str)
        digest = hashlib.sha256()
        for chunk in _serialised(replace(site, features=stand_in)):
            digest.update(chunk)
        digests[name] = digest.hexdigest()
    return digests


def _data_files(data: DataSettings) -> list[Path]:
    """Return the user's files that the run reads."""
    if data.name:
        return []
    patterns = [*as_tuple(data.path), *as_tuple(data.edges)]
    if not data.validation_fraction:
        patterns += as_tuple(data.test)
    paths: list[Path] = []
    for pattern in patterns:
        if not pattern.startswith(IN_MEMORY):
            paths += expand_paths([pattern], "data")
    return [path for path in paths if path.is_file()]


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _rows_digest(site: SiteData) -> str:
    """Hash a site's features, labels and row numbers, and which labels a reviewer has fixed."""
    digest = hashlib.sha256()
    for block in _feature_blocks(site.features):
        digest.update(np.ascontiguousarray(block).data)
    arrays: list[Any] = [site.evidence, site.rows]
    if site.decisions:
        arrays.append(site.decisions.fixed)
    for array in arrays:
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


def _feature_blocks(features: Any) -> Iterable[Any]:
    """Return the features to hash: all, or an even sample of images that are too many or random."""
    if not isinstance(features, LazyRows):
        return [features]
    step = 1
    if features.nbytes > MAX_FEATURE_BYTES or features.random:
        step += len(features) // _SAMPLED_IMAGES
    return features[::step]


def _serialised(value: Any) -> Iterator[bytes | memoryview]:
    """Yield a value's bytes. Unlike a pickle, they do not depend on which objects are shared."""
    if is_dataclass(value):
        yield from _serialised([getattr(value, field.name) for field in fields(value)])
    elif sparse.issparse(value):
        matrix = value.tocsr()
        yield from _serialised([matrix.shape, matrix.indptr, matrix.indices, matrix.data])
    elif isinstance(value, np.ndarray) and value.dtype == object:
        yield repr(value.tolist()).encode()
    elif isinstance(value, np.ndarray):
        yield repr((value.shape, value.dtype.str)).encode()
        yield np.ascontiguousarray(value).data
    elif isinstance(value, list):
        yield repr(len(value)).encode()
        for item in value:
            yield from _serialised(item)
    else:
        yield repr(value).encode()
