"""Score a deployed run: on the server's own test rows, or from the sites' counts."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from fedsift.config.schema import Config
from fedsift.data.encoders import ImageEncoder, MatrixEncoder
from fedsift.errors import some
from fedsift.messages.link import Link
from fedsift.messages.records import Request
from fedsift.models.card import ModelCard
from fedsift.models.frozen import Frozen
from fedsift.models.network import State
from fedsift.remote.terms import Marks
from fedsift.sim.encoding import through_frozen
from fedsift.sim.from_tables import read_test
from fedsift.sim.pool import Agreed, scorable_rows
from fedsift.sim.scoring import FolderOf, Measured, Scorer

_LABELS = ("wrong_before", "wrong_after", "missing", "ambiguous", "filled_right")


def own_scorer(
    config: Config, card: ModelCard, frozen: Frozen | None, device: str, notes: list[str]
) -> Scorer:
    """Return one for the rows of ``data.test``, which are the server's. There may be none."""
    if not config.data.test or config.data.validation_fraction:
        return Scorer(card, device, np.zeros(0), np.zeros(0, np.int64), {}, {})
    encoder = through_frozen(card.encoder, frozen, config)
    assert not isinstance(encoder, MatrixEncoder)
    image = encoder.column if isinstance(encoder, ImageEncoder) else None
    agreed = Agreed(layout=card.layout, unused=card.unused)
    table, labels = read_test(config.data, agreed, image, list(card.classes), None, notes)
    rows = scorable_rows(labels, notes)
    return Scorer(card, device, encoder.encode(table.take(rows), frozen), labels[rows], {}, {})


class RemoteScorer:
    def __init__(self, link: Link, config: Config, card: ModelCard, own: Scorer) -> None:
        self._link, self._config, self._classes = link, config, len(card.classes)
        self._own = own

    def accuracy(self, state: State) -> dict[str, float | None]:
        return self._own.accuracy(state)

    def final(self, state: State, folder_of: FolderOf) -> tuple[dict[str, Any], dict[str, Any]]:
        overall, _ = self._own.final(state, folder_of)
        if self._config.privacy.epsilon:
            return overall, {}
        request = Request("score", self._config.rounds, state)
        answers, _ = self._link.question(request, Marks, self._link.deployed, 1)
        size = self._classes + 1
        marks = {s: m for s, m in answers.items() if list(map(len, m.confusion)) == [size] * size}
        counts = sum((np.array(m.confusion) for m in marks.values()), np.zeros((size, size), int))
        if counts.any():
            right, rows = np.append(counts.diagonal()[:-1], 0), counts.sum(1)
            overall["accuracy"] = float(right.sum() / rows.sum())
            overall["balanced_accuracy"] = float((right[rows > 0] / rows[rows > 0]).mean())
            overall["confusion"] = counts[:-1, :-1].tolist()
        if known := {site: m for site, m in marks.items() if m.labels}:
            overall["labels"] = _pooled([m.labels for m in known.values()], _LABELS)
            audits = [m.audit for m in known.values()]
            overall["audit"] = _pooled(audits, ("auroc", "average_precision"))
        if unscored := [site for site in self._link.deployed if site not in marks]:
            overall["notes"] = [f"The scores lack {some(unscored)}, which sent none."]
        return overall, {site: _pooled([m.labels], _LABELS) for site, m in known.items()}


def _pooled(sites: list[dict[str, Measured]], names: Iterable[str]) -> dict[str, Any]:
    """Average each figure over the sites, by the rows that it was measured on."""
    pooled = {}
    for name in names:
        values, rows = np.array([figures.get(name, (0, 0)) for figures in sites]).T
        pooled[name] = float(np.average(values.clip(0, 1), weights=rows)) if rows.any() else None
    return pooled
