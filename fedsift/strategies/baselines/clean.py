"""A reference line: what the same sites would reach without label noise."""

from fedsift.strategies.fedavg import FedAvg, FedAvgState


class Clean(FedAvg[FedAvgState]):
    """Reference: FedAvg on the true labels, which the simulator hands to the sites."""

    reference = "clean"
