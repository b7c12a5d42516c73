"""A trainer that runs under FedCova as well as under FedAvg, and reports a metric of its own."""

import torch
from pydantic import Field

from fedsift.plugin import Trainer, TrainerSettings


class Jitter(Trainer):
    """The strategy's own loss, on rows with Gaussian noise."""

    runs_under_fedcova = True

    class Settings(TrainerSettings):
        jitter: float = Field(0.1, ge=0)
        """The noise's standard deviation."""

    def loss(self, network, batch):
        rows = batch.rows if batch.rows.is_floating_point() else batch.rows / 255
        noise = self.settings.jitter * torch.randn_like(rows)
        batch.site.log(noise_length=noise.flatten(1).norm(dim=1).mean())
        return self.strategy_loss(network(rows + noise), batch.targets)
