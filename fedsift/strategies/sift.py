"""sift: judge every label before training, and train on what the labels probably are.

The kernel judge comes from sums over all sites, so it needs no clean site, and no network has to
learn from wrong labels before they can be found.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

import torch
from flwr.app import ArrayRecord, ConfigRecord, Message
from flwr.serverapp import Grid
from torch import Tensor, nn

from fedsift.data.evidence import NO_LABEL, is_informative
from fedsift.messages.records import Answer, Request
from fedsift.methods.audit import RELABEL_ABOVE, unverifiable
from fedsift.models.network import Network
from fedsift.strategies.baselines.fedavgm import FedAvgM
from fedsift.strategies.choice import trainer_for
from fedsift.strategies.fedavg import FedAvgRole
from fedsift.strategies.judge import Judge, Unfit

if TYPE_CHECKING:
    from fedsift.client.site import Site
    from fedsift.client.trainers.base import Batch, Loss

_MIX_ROWS = 10  # how strongly a site's mix of classes is drawn to the federation's


class SiftRole(FedAvgRole):
    tasks = (*FedAvgRole.tasks, "sift")

    def sift(self, site: Site) -> Answer:
        """Keep the judge's opinion: whole for cross-entropy, and as new labels for other losses."""
        believed, given = self.judge_role.opinion(site)[0].float(), site.given
        counts = self.request.options["counts"]
        kept = unverifiable(given, counts) | ~self.judge_role.known_classes()[given]
        if site.fixed is not None:
            kept |= torch.tensor(site.fixed)
        kept &= given != NO_LABEL
        believed[kept] = torch.tensor(site.evidence).float()[kept]
        if trainer_for(self.config, site.whole) == "ce":
            labelled = believed[torch.from_numpy(is_informative(site.evidence))]
            tilt = _tilt(labelled.sum(0), self.judge_role.mix())
            site.remember({"believed": believed, "tilt": tilt})
        else:
            confidence, likeliest = believed.max(1)
            site.relabel(likeliest.where((given != NO_LABEL) & (confidence > RELABEL_ABOVE), given))
        return Answer()

    def loss_for(self, site: Site) -> Loss:
        if "believed" not in site.state:
            return site.trainer.loss
        believed, tilt = site.state["believed"], site.state["tilt"].to(site.trainer.device)

        def loss(network: Network, batch: Batch) -> Tensor:
            targets = believed[batch.indices].to(tilt.device)
            return nn.functional.cross_entropy(network(batch.rows) + tilt, targets)

        return loss


class Sift(FedAvgM):
    """Judge all labels first, and train on the probable classes. Needs no clean site."""

    role = SiftRole
    memory = ("unfit",)
    unfit = ""  # why the labels were not judged

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        if server_round == 1:
            self._sift()
        return super().configure_train(server_round, arrays, config, grid)

    def notes(self) -> list[str]:
        return [f"sift trained on the labels as given: {self.unfit}."] if self.unfit else []

    def _sift(self) -> None:
        judge = Judge(self.config, self.courier, self.card, round=0)
        try:
            judge.fit()
            judge.refine()
        except Unfit as reason:
            self.unfit = str(reason)
            return
        request = Request("sift", 0, options={"counts": self.class_counts()})
        self.courier.exchange(judge.attached_to(request), self.able())


def _tilt(own: Tensor, mix: Tensor) -> Tensor:
    """Return what a site adds to the logits, so that the network need not learn its mix of classes.

    This is the logit adjustment of Menon et al. (ICLR 2021), towards the federation's mix.
    """
    return ((own + _MIX_ROWS * mix) / (own.sum() + _MIX_ROWS) / mix).log().float()
