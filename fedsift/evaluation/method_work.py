"""Score a method's own work, which it leaves in the sites' states, against the true labels.

That work is the labels that it trains on, and its suspicions. `outcomes` scores the audit's.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from fedsift.config.schema import Config
from fedsift.core.arrays import FloatArray
from fedsift.core.evidence import NO_LABEL, Labels
from fedsift.core.seeds import generator
from fedsift.core.site import LOSS_SUSPICIONS, PROPOSED, REPORTED_TARGETS, SUSPICIONS
from fedsift.core.tensors import Tensors
from fedsift.data.array_types import Features
from fedsift.evaluation.metrics.relabels import LabelCounts, Measured, likeliest_classes
from fedsift.evaluation.metrics.suspicions import suspicion_auroc
from fedsift.evaluation.outcomes import Truth
from fedsift.strategies.sift.labels import POSTERIOR

# The sample for memorisation. Training on a row costs about three forward passes, so this share of
# the rows that a round trains on adds about 1% to it.
_SAMPLE_SHARE = 0.03
_SAMPLE_RANGE = 100, 2000
_MAX_SAMPLE_BYTES = 2**26


def training_labels(truth: Truth, state: Tensors) -> Labels:
    """Read from a site's state the label that each training row trains on, or ``NO_LABEL``."""
    given = truth.training_labels
    for key in (REPORTED_TARGETS, POSTERIOR):
        if key in state:
            return likeliest_classes(state[key].float().numpy(), given)
    # The rest follows `Site.memberships`.
    labels = np.asarray(state.get("labels", given))
    fallback = likeliest_classes(state["soft"].numpy(), given) if "soft" in state else given
    return np.where(labels == NO_LABEL, fallback, labels)


def count_proposals(truth: Truth, state: Tensors) -> LabelCounts:
    """Count the labels that a site has yet to adopt, as relabels of its current ones."""
    current = np.asarray(state.get("labels", truth.training_labels))
    return LabelCounts.of(truth.training_classes, current, state[PROPOSED].numpy())


class MethodTracker:
    """Follows the states of the sites, and reads each one only when its version has changed.

    Args:
        truths: The true labels, by site.
    """

    def __init__(self, truths: Mapping[str, Truth]) -> None:
        self._truths = truths
        self._versions: dict[str, int] = {}
        self._counts = np.zeros((len(truths), len(LabelCounts._fields)), np.int64)
        # By key and then by site, the suspicions of the rows that `Truth.is_judged` marks.
        self._suspicions: dict[str, dict[str, FloatArray]] = {SUSPICIONS: {}, LOSS_SUSPICIONS: {}}
        self._row_auroc: Measured = (0.0, 0)

    def figures(
        self, versions: Mapping[str, int], load: Callable[[str, int], Tensors]
    ) -> dict[str, Measured]:
        """Return the `LABEL_FIGURES` and ``row_auroc``, over all sites.

        Args:
            versions: By site, the version of its state to score. The default is the empty one, 0.
            load: Takes a site's name and a version, and returns that state.
        """
        has_new_suspicions = False
        for number, (name, truth) in enumerate(self._truths.items()):
            version = versions.get(name, 0)
            if self._versions.get(name) == version:
                continue
            self._versions[name] = version
            state = load(name, version)
            labels = training_labels(truth, state)
            self._counts[number] = LabelCounts.of(
                truth.training_classes, truth.training_labels, labels, truth.stopping
            )
            has_new_suspicions |= self._read_suspicions(name, state)

        if has_new_suspicions:
            self._row_auroc = self._score_suspicions()
        return LabelCounts(*self._counts.sum(0)).figures() | {"row_auroc": self._row_auroc}

    def _read_suspicions(self, site: str, state: Tensors) -> bool:
        """Keep the suspicions in a site's state, and say whether any has changed."""
        is_judged = self._truths[site].is_judged
        has_changed = False
        for key in self._suspicions.keys() & state.keys():
            suspicions = state[key].numpy()[: len(is_judged)][is_judged]
            previous = self._suspicions[key].get(site)
            has_changed |= previous is None or previous.tobytes() != suspicions.tobytes()
            self._suspicions[key][site] = suspicions
        return has_changed

    def _score_suspicions(self) -> Measured:
        """Rank the rows of all sites by the tasks' suspicions, or else by those of the loss."""
        by_site = self._suspicions[SUSPICIONS] or self._suspicions[LOSS_SUSPICIONS]
        truths = [self._truths[name] for name in by_site]
        is_wrong = np.concatenate([truth.is_wrong[truth.is_judged] for truth in truths])
        return suspicion_auroc(is_wrong, np.concatenate(list(by_site.values())))


@dataclass(frozen=True)
class WrongRows:
    """Some m training rows whose given labels are wrong.

    A network that predicts such a label has *memorised* it.

    Attributes:
        truths: The true labels, by site.
        rows: By site, the indices of the rows. A site without any is absent.
    """

    truths: Mapping[str, Truth]
    rows: dict[str, NDArray[np.intp]]

    @classmethod
    def all(cls, truths: Mapping[str, Truth]) -> "WrongRows":
        """Return all such rows of these sites."""
        rows = {name: np.flatnonzero(truths[name].is_wrong) for name in sorted(truths)}
        return cls(truths, {name: indices for name, indices in rows.items() if len(indices)})

    @classmethod
    def sample(cls, truths: Mapping[str, Truth], config: Config) -> "WrongRows":
        """Return a seeded, uniform sample that is small enough to score in every round."""
        wrong = cls.all(truths)
        if not wrong.rows:
            return wrong
        site_ends = np.cumsum([len(rows) for rows in wrong.rows.values()])
        ranks = generator(config.seed, "memorisation").permutation(site_ends[-1])
        masks = np.split(ranks < _sample_size(truths, config), site_ends[:-1])
        sampled = {}
        for (name, rows), is_chosen in zip(wrong.rows.items(), masks, strict=True):
            if is_chosen.any():
                sampled[name] = rows[is_chosen]
        return cls(truths, sampled)

    def at(self, site: str) -> "WrongRows":
        """Return those of the rows that are at one site."""
        return WrongRows(self.truths, {site: self.rows[site]} if site in self.rows else {})

    @cached_property
    def labels(self) -> Labels:
        """The m given labels."""
        by_site = [self.truths[name].training_labels[rows] for name, rows in self.rows.items()]
        return np.concatenate(by_site)

    @cached_property
    def features(self) -> Features:
        """The m rows, as the network takes them."""
        by_site = [self.truths[name].features[rows] for name, rows in self.rows.items()]
        if len(by_site) == 1:  # lazy rows can then stay unread
            return by_site[0]
        return np.concatenate([np.asarray(features) for features in by_site])


def _sample_size(truths: Mapping[str, Truth], config: Config) -> int:
    training_rows = sum(len(truth.training_labels) for truth in truths.values())
    rows_per_round = training_rows * config.sites.fraction * config.trainer.epochs
    row_bytes = max(next(iter(truths.values())).features[:1].nbytes, 1)
    affordable = min(_SAMPLE_SHARE * rows_per_round, _MAX_SAMPLE_BYTES / row_bytes)
    return int(np.clip(affordable, *_SAMPLE_RANGE))
