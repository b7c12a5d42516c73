"""Hashes of a run's data, by which a change to it is noticed."""

import hashlib
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from fedsift.config.schema import IN_MEMORY, DataSettings, listed
from fedsift.core.lazy_rows import MAX_FEATURE_BYTES, LazyRows
from fedsift.data.paths import expand
from fedsift.data.site_data import SiteData


def data_digests(data: DataSettings, sites: dict[str, SiteData]) -> dict[str, str]:
    """Hash each file, and each site's rows, which may also come from folders and data frames."""
    tested = () if data.validation_fraction else listed(data.test)
    patterns = () if data.name else (*listed(data.path), *listed(data.edges), *tested)
    paths = [path for p in patterns if not p.startswith(IN_MEMORY) for path in expand([p], "data")]
    files = {str(path): _of_file(path) for path in paths if path.is_file()}
    return files | {f"the rows of {name}": _of_site(site) for name, site in sites.items()}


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
