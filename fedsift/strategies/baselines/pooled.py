"""A reference line: what the same labels would reach if rows could leave their sites."""

from fedsift.strategies.fedavg import FedAvg, FedAvgState


class Pooled(FedAvg[FedAvgState]):
    """Reference: all rows at one site, with the labels that their sites gave them."""

    reference = "pooled"
