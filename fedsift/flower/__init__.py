"""FedCova for a Flower app of your own. examples/flower-app shows both sides.

Start at `strategy`, the server's side, and then read `client`. They carry the round of
`strategies.fedcova.algorithm` over Flower's own messages. `records` is what they add to a message,
and `unchanged` is what they leave out of it.
"""

from fedsift.flower.client import FedCovaClient
from fedsift.flower.strategy import FedCova

__all__ = ["FedCova", "FedCovaClient"]
