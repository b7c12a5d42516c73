"""Decide which rows each site holds."""

import numpy as np
import pandas as pd

from fedsift.config.schema import Config
from fedsift.core.seeds import generator
from fedsift.data.dataset import Dataset
from fedsift.data.labels import in_order
from fedsift.data.tables import Indices
from fedsift.sim.partitions import partition

_ROWS_A_SITE = 200  # of a file that is split at random; fewer would make most categories rare


def with_sites(config: Config, dataset: Dataset, notes: list[str]) -> Config:
    """Fill in how the user's own rows are shared, if no key says so."""
    if config.sites.partition or config.data.site:
        return config
    chosen: dict[str, str | int] = {"partition": "files"}
    if dataset.sites is None:
        count = min(max(len(dataset.rows) // _ROWS_A_SITE, 2), 10)
        chosen = {"partition": "iid", "count": count}
        notes.append(f"No column names the sites, so the rows are shared at random among {count}.")
    return config.model_copy(update={"sites": config.sites.model_copy(update=chosen)})


def rows_by_site(dataset: Dataset, config: Config, notes: list[str]) -> dict[str, Indices]:
    """Return the rows of each site that has any. Its training rows come first."""
    if dataset.sites is None:
        assert config.sites.count
        digits = len(str(config.sites.count - 1))
        names = [f"site-{number:0{digits}}" for number in range(config.sites.count)]
        rng, edges = generator(config.seed, "partition"), dataset.graph and dataset.graph.edges
        owners = partition(dataset.strata[: dataset.trained], config.sites, rng, edges)
        owners = np.concatenate([owners, rng.choice(owners, len(dataset.rows) - dataset.trained)])
    else:
        names = in_order(set(dataset.sites))
        owners = pd.Index(names).get_indexer(dataset.sites)
    ends = np.bincount(owners, minlength=len(names)).cumsum()
    site_rows = dict(zip(names, np.split(owners.argsort(kind="stable"), ends[:-1]), strict=True))
    if empty := [name for name, rows in site_rows.items() if not len(rows)]:
        notes.append(f"Skipped, as they hold no rows: {', '.join(empty)}.")
    return {name: rows for name, rows in site_rows.items() if len(rows)}
