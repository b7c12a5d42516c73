"""The choices that both the settings and the models name. The models do without pydantic."""

from typing import Literal

Head = Literal["linear", "covariance"]
"""What the network ends in: class scores, or features for a covariance classifier."""

Scaling = Literal["none", "sum", "length"]
Pooling = Literal["own", "plain"]
