"""Under differential privacy, what is usually learned from the sites comes from public rows."""

import numpy as np

from fedsift.config.schema import Config
from fedsift.data.traits import Member
from fedsift.errors import InputError
from fedsift.models.frozen import Frozen
from fedsift.sim.encoding import encoded, simulated_encoder, through_frozen
from fedsift.sim.from_tables import cells_of, read_rows, table_pool
from fedsift.sim.pool import Agreed
from fedsift.sim.sites import site_data


def public_terms(config: Config, frozen: Frozen | None, notes: list[str]) -> tuple[Agreed, Member]:
    """Return how rows are read, and the totals that stand for a site's when defaults are chosen."""
    whole = {"test_fraction": 0, "validation_fraction": 0, "limit": None, "decisions": None}
    data = config.data.model_copy(update=whole | {"path": config.privacy.public})
    config = config.model_copy(update={"data": data})
    try:
        cells = cells_of(read_rows(data, None, notes), data, notes)
        pool = table_pool(cells, config, None, notes, site="public")
        members = {"public": np.arange(len(pool.rows))}
        encoder = through_frozen(simulated_encoder(pool, members, frozen, notes), frozen, config)
    except InputError as error:
        raise InputError(f"privacy.public is read as {error}") from None
    pool = encoded(pool, members, encoder, frozen)
    return pool.agreed(), Member.of(site_data("public", members["public"], pool, pool.evidence), "")
