"""What sites share so that DPCLS sees dissimilarity across them.

Before the first round, each site lists its common candidate sets. In every round, it adds up its
soft labels over the rows of each set that the server chose.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, cast

import numpy as np
import torch

from fedsift.config.schema import Config
from fedsift.config.trainers import DpclsSettings
from fedsift.data.evidence import is_informative
from fedsift.messages.courier import Courier
from fedsift.messages.records import Answer, Reply, Request, Shapes
from fedsift.methods.dpcls_sets import common_sets, membership
from fedsift.models.network import State

if TYPE_CHECKING:
    from fedsift.client.site import Site

_LISTED = ("set_classes", "set_sizes", "set_rows")


@dataclass
class SharedSets:
    """The server's half. It stays empty unless some site runs the cross-site form."""

    arrays: State = field(default_factory=dict)  # for each training request
    expects: Shapes = field(default_factory=dict)

    def agree(self, config: Config, courier: Courier, classes: int) -> None:
        settings = cast(DpclsSettings, config.trainer)
        if all(m.trainer != "dpcls" for m in courier.members.values()) or settings.exact:
            return
        rows: Counter[tuple[int, ...]] = Counter()
        for figures in courier.exchange(Request("list_sets", tells=_LISTED)).figures.values():
            held, sizes, counts = (figures[name] for name in _LISTED)
            listed = np.split(held, np.cumsum(sizes, dtype=int))[:-1]
            rows.update(dict(zip(map(tuple, listed), counts, strict=True)))
        chosen = rows.most_common(settings.max_sets)
        sets, totals = torch.zeros(len(chosen), classes), torch.zeros(len(chosen), classes)
        for place, (held, count) in enumerate(chosen):
            sets[place, list(held)], totals[place, list(held)] = 1, count / len(held)
        self.arrays = {"sets.classes": sets, "sets.totals": totals}
        self.expects = {"sets.totals": list(totals.shape)}

    def absorb(self, reply: Reply) -> None:
        self.arrays |= {name: reply.sums[name].float() for name in self.expects}


def list_sets(site: Site, config: Config) -> Answer:
    settings = cast(DpclsSettings, config.trainer)
    sets, rows = common_sets(site.evidence[is_informative(site.evidence)])
    told = min(settings.max_sets, int((rows >= config.privacy.least_rows).sum()))
    listed = sets[:told].nonzero()[1], sets[:told].sum(1), rows[:told]
    return Answer(figures={name: a.tolist() for name, a in zip(_LISTED, listed, strict=True)})


def set_totals(site: Site, config: Config, request: Request) -> State:
    """Return the site's part of T, if the request asks for it."""
    if (sets := request.arrays.get("sets.classes")) is None:
        return {}
    members = site.resident("members", lambda: membership(site.evidence, sets.numpy() > 0))
    enough = members.sum(1) >= config.privacy.least_rows
    return {"sets.totals": torch.from_numpy(members @ site.memberships.numpy() * enough[:, None])}
