"""FedCova for a Flower app of your own. examples/flower-app shows both sides."""

from fedsift.flower.client import FedCovaClient
from fedsift.flower.strategy import FedCova

__all__ = ["FedCova", "FedCovaClient"]
