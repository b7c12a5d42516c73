"""Hashes of a run's data, by which a change to it is noticed."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields, is_dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from fedsift.config.schema import IN_MEMORY, DataSettings, as_tuple
from fedsift.core.lazy_rows import MAX_FEATURE_BYTES, LazyRows
from fedsift.data.paths import expand
from fedsift.data.site_data import SiteData

_ROWS_OF = "the rows of "


def data_digests(data: DataSettings, sites: dict[str, SiteData]) -> dict[str, str]:
    """Hash each file, and each site's rows, which may also come from folders and data frames."""
    tested = () if data.validation_fraction else as_tuple(data.test)
    patterns = () if data.name else (*as_tuple(data.path), *as_tuple(data.edges), *tested)
    paths = [path for p in patterns if not p.startswith(IN_MEMORY) for path in expand([p], "data")]
    files = {str(path): _of_file(path) for path in paths if path.is_file()}
    return files | {_ROWS_OF + name: _of_site(site) for name, site in sites.items()}


def whole_digests(
    sites: Mapping[str, SiteData], known: Mapping[str, str] | None = None
) -> dict[str, str]:
    """Hash every field of each site. With ``known``, their `data_digests`, features are not read.

    Unlike those, these are never stored, and may change with any release.
    """
    digests = {}
    for name, site in sites.items():
        rows = known[_ROWS_OF + name] if known else _of_site(site)
        features: Any = rows, site.features.shape, site.features.dtype.str
        digest = hashlib.sha256()
        for part in _parts(replace(site, features=features)):
            digest.update(part)
        digests[name] = digest.hexdigest()
    return digests


def _parts(value: Any) -> Iterator[bytes | memoryview]:
    """Unlike a pickle, these depend on the values alone, and not on which objects are shared."""
    if is_dataclass(value):
        yield from _parts([getattr(value, field.name) for field in fields(value)])
    elif sparse.issparse(value):
        matrix = value.tocsr()
        yield from _parts([matrix.shape, matrix.indptr, matrix.indices, matrix.data])
    elif isinstance(value, np.ndarray) and value.dtype != object:
        yield repr((value.shape, value.dtype.str)).encode()
        yield np.ascontiguousarray(value).data
    elif isinstance(value, list):
        yield repr(len(value)).encode()
        yield from chain.from_iterable(map(_parts, value))
    else:
        yield repr(value.tolist() if isinstance(value, np.ndarray) else value).encode()


def _of_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _blocks(features: Any) -> Iterable[Any]:
    """Of more images than memory could hold, a thousand are read, spread evenly."""
    if not isinstance(features, LazyRows):
        return [features]
    whole = features.nbytes <= MAX_FEATURE_BYTES and not features.random
    return features[:: 1 if whole else 1 + len(features) // 1000]


def _of_site(site: SiteData) -> str:
    digest = hashlib.sha256()
    rest = site.evidence, site.rows, site.decisions and site.decisions.fixed
    for array in chain(_blocks(site.features), rest):
        if array is not None:
            digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()
