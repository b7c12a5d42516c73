"""Give validation rows the labels that their sites would have. Start at `noisy_validation`.

A real site has no clean rows to tune on. So each validation row belongs to a site, and gets that
site's noise.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from fedsift.client.dataset import SiteRows
from fedsift.config.schema import Config, is_user_partition
from fedsift.core.arrays import Indices
from fedsift.core.evidence import NO_LABEL, Evidence, Labels, is_ambiguous, is_informative
from fedsift.core.notes import add_note
from fedsift.core.seeds import generator
from fedsift.data.array_types import Names
from fedsift.data.dataset import Dataset, ValidationRows
from fedsift.data.readers.python_objects import Frames
from fedsift.sim.site_noise import SiteNoise
from fedsift.sim.user_partition import listed_sites


@dataclass(frozen=True)
class NoisyValidation:
    """The m validation rows, as their sites have them.

    Attributes:
        evidence: m × C, with noise.
        labels: m classes. A candidate set has one member, drawn at random, for the figures that
            need a single label. A row without a label has ``NO_LABEL``, and is not scored.
        sites: Each row's site.
    """

    evidence: Evidence
    labels: Labels
    sites: Names


def noisy_validation(
    dataset: Dataset, site_rows: SiteRows, config: Config, frames: Frames | None
) -> NoisyValidation:
    """Give each validation row a site, and that site's noise. Decided labels are spared.

    Args:
        dataset: The encoded rows, which have ``validation``.
        site_rows: Each site's places in the dataset.
        config: The run's settings.
        frames: The objects that the user gave from Python, which may hold the partition.
    """
    validation = dataset.validation
    assert validation
    sites = _sites_of(validation, dataset, site_rows, config, frames)
    noise = SiteNoise(config, list(site_rows), dataset.classes)
    evidence = validation.evidence.copy()
    for site, rows in pd.Series(sites).groupby(sites).indices.items():
        training = site_rows[site][site_rows[site] < dataset.trained]
        if dataset.graph:
            features = dataset.features, validation.places[rows]
        else:
            features = dataset.test_features, rows
        # The noise is drawn as for the site's training rows, with these rows behind them. So it
        # sees the site's classes, and repeats whatever it draws once for a site.
        together = np.concatenate([dataset.evidence[training], evidence[rows]])
        noisy = noise.add(site, together, [(dataset.features, training), features])
        evidence[rows] = noisy[len(training) :]
    evidence[validation.is_decided] = validation.evidence[validation.is_decided]

    _add_notes(evidence)
    draws = generator(config.data_seed, "validation labels").random(evidence.shape)
    labels = np.where(is_informative(evidence), (draws * evidence).argmax(1), NO_LABEL)
    return NoisyValidation(evidence, labels, sites)


def _sites_of(
    validation: ValidationRows,
    dataset: Dataset,
    site_rows: SiteRows,
    config: Config,
    frames: Frames | None,
) -> Names:
    """Return each validation row's site: the one that the data or the user names, if there is one.

    Otherwise it is the site of a random training row of the same class, as if the partition had
    dealt this row too.
    """
    holders = np.full(len(dataset.rows), "", object)
    for name, places in site_rows.items():
        holders[places] = name

    partition = config.sites.partition
    named: Names | None
    if dataset.graph:
        named = holders[validation.places]
    elif partition and is_user_partition(partition):
        named = listed_sites(partition, validation.places, dataset, frames)
    else:
        named = validation.sites

    training = np.flatnonzero(holders[: dataset.trained] != "")
    rng = generator(config.data_seed, "validation sites")
    peers = _draw_peers(validation.strata, dataset.strata[training], rng)
    drawn: Names = holders[training[peers]]
    if named is None:
        return drawn
    return np.where(pd.Series(named).isin(list(site_rows)), named, drawn)


def _draw_peers(strata: Labels, training_strata: Labels, rng: np.random.Generator) -> Indices:
    """For each row, draw a training row of its class, or of any class if its own has none."""
    peers = rng.integers(len(training_strata), size=len(strata))
    for stratum in np.intersect1d(strata, training_strata):
        rows = np.flatnonzero(strata == stratum)
        peers[rows] = rng.choice(np.flatnonzero(training_strata == stratum), len(rows))
    return peers


def _add_notes(evidence: Evidence) -> None:
    """Note the validation rows that have no label, or a candidate set."""
    unlabelled = int((~is_informative(evidence)).sum())
    if unlabelled:
        add_note(
            f"{unlabelled:,} of {len(evidence):,} validation rows have no label at their sites, "
            "and are not scored."
        )
    ambiguous = int(is_ambiguous(evidence).sum())
    if ambiguous:
        add_note(
            f"{ambiguous:,} validation rows have a candidate set. A prediction in it counts as "
            "right."
        )
