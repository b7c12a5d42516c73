"""Two reference lines: the same sites without label noise, and the same labels in one place."""

from fedsift.strategies.fedavg import FedAvg, FedAvgState


class Clean(FedAvg[FedAvgState]):
    """Reference: FedAvg on the true labels, which the simulator hands to the sites."""


class Pooled(FedAvg[FedAvgState]):
    """Reference: all rows at one site, with the labels that their sites gave them."""
