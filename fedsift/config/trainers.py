"""The trainers' own keys. Among those that `auto` may pick, a name has one meaning."""

from typing import Literal

from pydantic import Field

from fedsift.config.schema import TrainerSettings


class NeighbourSettings(TrainerSettings):
    neighbours: int = Field(10, ge=1, le=100)
    """How many nearest rows each row is joined to, where there is no graph."""


class InferringSettings(NeighbourSettings):
    warm_up: float = Field(0.25, ge=0, le=1)
    """The share of the rounds before the shared network's opinion counts."""


class DpclsSettings(InferringSettings):
    exact: bool = False
    """The solver over all pairs of a site's rows; true where that is quick and sound."""
    kernel: Literal["rbf", "linear"] = "rbf"
    """Of the ridge regression."""
    ridge: float = Field(0.05, gt=0, le=1e9)
    """λ, the regression's penalty."""
    alpha: float = Field(0.01, ge=0, le=1000)
    """α, how strongly dissimilar rows are kept from sharing a class. 0 is the ablation."""
    beta: float = Field(0.001, ge=0, le=1000)
    """β, how far dissimilarity spreads along the neighbour graph."""
    max_sets: int = Field(256, ge=0, le=4096)
    """How many candidate sets, commonest first, the sites compare their rows with."""


class LabelPropSettings(InferringSettings):
    solver: Literal["iterative", "direct"] = "iterative"
    """Conjugate gradients, or a sparse factorisation."""
    space: Literal["input", "encoder"] | None = None
    """Where neighbours are sought; encoder for a convolutional network, else input."""
    model_share: float = Field(0.2, ge=0, lt=1)
    """Without a graph, the chance at each step that a walk takes the model's opinion."""
    refreshes: int = Field(3, ge=1)
    """Without a graph, how many times labels are propagated after the warm-up."""
    exchanges: int = Field(200, ge=2)
    """The most exchanges in which walks cross sites."""


class DiffusionSettings(TrainerSettings):
    steps: int = Field(10, ge=1, le=1000)
    """K, the steps of propagation; 2 for sgc."""
    teleport: float = Field(0.1, ge=0, le=1)
    """The share that returns to the start at each step."""
    penalty: float = Field(0.005, ge=0)
    """The L2 penalty on the first layer's weights."""


class PtaSettings(NeighbourSettings, DiffusionSettings):
    form: Literal["adaptive", "static", "dynamic"] = "adaptive"
    """How soft labels are weighted by the model's belief: PTA, PTS or PTD."""
    fast: bool = False
    """Predict with the network alone, without propagating."""


class ClexSettings(TrainerSettings):
    exchange: float = Field(0.5, ge=0, le=1)
    """The share of the other classes whose logits the two views swap. 0 is the ablation."""
    normalise: bool = True
    """Whether logits are divided by their p-norm before suppression."""
    p: float | None = Field(None, ge=1, le=100)
    """The order of that norm; 3."""
    suppression: float = Field(1.0, ge=0)
    """The weight of pushing down the other classes."""
    spared: int = Field(1, ge=0)
    """How many of them, drawn at random, are not pushed down. 0 is the ablation."""
    consistency: float = Field(2.0, ge=0)
    """The weight of the two views' agreement on where each class is seen."""
    cross_entropy: float = Field(0.4, ge=0)
    """The weight of each view's cross-entropy."""


class CoTeachingSettings(TrainerSettings):
    forget_rate: float | None = Field(None, ge=0, lt=1)
    """The share of each batch that is dropped; ρτ under simulated noise, else 0.2."""
    warm_up: float = Field(0.25, ge=0, le=1)
    """The share of the rounds over which that share rises from 0."""


class GceSettings(TrainerSettings):
    q: float = Field(0.7, gt=0, le=1)
    """The exponent: near 0 it is cross-entropy, and at 1 the mean absolute error."""


class MixupSettings(TrainerSettings):
    mixup: float = Field(1.0, gt=0, le=1000)
    """α of the Beta distribution; the larger, the more evenly two rows are blended."""


class SceSettings(TrainerSettings):
    cross_entropy: float = Field(0.1, ge=0)
    """α, the weight of cross-entropy."""
    reverse: float = Field(1.0, ge=0)
    """β, the weight of reverse cross-entropy."""
