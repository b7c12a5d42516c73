"""Choices that both the settings and the networks name.

They stand apart from the schema, so that the networks can be imported without pydantic.
"""

from typing import Literal

Head = Literal["linear", "covariance"]
"""What a network ends in: class scores, or features for a covariance classifier."""

Scaling = Literal["none", "sum", "length"]
"""Whether a network first gives every row the same sum, or the same Euclidean length."""

Pooling = Literal["own", "plain"]
"""How a frozen encoder makes one vector of an image or a text. See ``model.pooling``."""
