"""The ``strategy.*`` keys of each built-in strategy.

They stand apart from the strategies' code, so that bad settings are refused without loading it.
"""

from typing import Literal

from pydantic import Field

from fedsift.config.schema import StrategySettings

_MIN_TOLERANCE = 0.01  # at 0, a class of few rows has a singular covariance

PUBLISHED_FEDCOVA: dict[str, object] = {
    "rounds": 500,
    "precision": "full",
    "model.name": "resnet18",
    "model.hidden": 512,
    "model.dim": 128,
    "trainer.epochs": 1,
    "trainer.batch-size": 625,
    "trainer.optimizer": "sgd",
    "trainer.learning-rate": 0.1,
    "trainer.schedule": "constant",
    "trainer.momentum": 0.9,
    "trainer.weight-decay": 5e-4,
    "trainer.augment": "crop-flip",
    "trainer.crop-padding": 8,
    "strategy.classifier": "subspace",
    "strategy.temperature": 10,
    "strategy.guard": False,
    "strategy.external": 5,
    "strategy.sample": 0,
}
"""The preset that ``strategy.published`` turns on. The other keys default to the paper's values."""


class FedCovaSettings(StrategySettings):
    """The keys of FedCova."""

    published: bool | None = None
    """Use the paper's network, optimiser, rounds and corrector for every key that you do not set.
    """
    tolerance: float = Field(2.0, ge=0, le=1000)
    """The error tolerance e. For d features, e / d is added to the diagonal of every covariance. 0
    is the ablation.
    """
    anchor: float = Field(0.01, ge=0, le=1000)
    """The weight of the global class covariances in the loss."""
    anchor_momentum: float = Field(0.7, ge=0, lt=1)
    """The momentum of the moving average of the global class covariances."""
    sample: int = Field(16, ge=0)
    """Between corrections, each class covariance is estimated from about this many times d rows,
    for d features. 0 uses all rows.
    """
    classifier: Literal["subspace", "gaussian"] = "subspace"
    """The rule that turns the class covariances into class scores."""
    alpha: float = Field(2.0, ge=0.5, le=6)
    """The exponent of the subspace classifier. 1 gives the Mahalanobis distance."""
    means: bool = False
    """An ablation that centres each class on its mean, in the classifier and the corrector."""
    corrector: bool = True
    """Whether sites relabel rows during training. false is the ablation."""
    correct_start: float = Field(0.42, ge=0, le=1)
    """The share of the rounds after which label correction starts."""
    corrections: int = Field(10, ge=1)
    """The number of corrections, spread evenly over the rounds after strategy.correct-start."""
    correct_sites: float = Field(0.5, gt=0, le=1)
    """The share of the sites, noisiest first, that relabel in one correction."""
    external: int | None = Field(None, ge=0)
    """How many of the noisiest sites are judged by a classifier that leaves out their own
    covariances. The default is all sites.
    """
    correct_rows: float = Field(0.5, gt=0, le=1)
    """Of the rows where the corrector disagrees with the label, the share that a site relabels,
    most confident first.
    """
    threshold: float = Field(0.5, ge=0, lt=1)
    """The probability that a new label must exceed."""
    temperature: float | None = Field(None, gt=0)
    """The corrector's softmax temperature. By default it is calibrated; the paper uses 10, with 128
    features.
    """
    guard: bool = True
    """Relabel only rows that are probably wrong, and only once some site's labels agree well enough
    with the model.
    """

    def ridge(self, dim: int) -> float:
        """Return t = e / d, which is added to the diagonal of every covariance of d features."""
        return max(self.tolerance, _MIN_TOLERANCE) / dim

    def correction_rounds(self, rounds: int) -> set[int]:
        """Return the rounds that end in a correction. For 500: 210, 239, ..., as published."""
        if not self.corrector:
            return set()
        first = self.correct_start * rounds
        interval = (rounds - first) / self.corrections
        scheduled = {round(first + index * interval) for index in range(self.corrections)}
        # Round 1 is left out, as its moments are those of the untrained encoder.
        return {number for number in scheduled if 1 < number < rounds}


class FedCovaPlusSettings(StrategySettings):
    """The keys of fedcova-plus."""

    common_target: bool = True
    """Whether the classifier's weights are fixed class targets, and not trained. This does not
    apply to a pretrained network.
    """
    tilt: bool = True
    """Whether a site adds the logarithm of its class proportions to the logits in training."""
    corrector: bool = True
    """Whether sites fit noise matrices and use them in the loss. false is the ablation."""
    correct_every: int = Field(3, ge=1)
    """The number of rounds between corrections. Each correction is a pass over the rows of all
    sites.
    """
    blend: float = Field(0.6, ge=0, le=1)
    """The weight of the corrector's probabilities in the loss, as reached in the last round."""
    covariances: bool = True
    """Whether labels are scored with the aggregated covariance. With false, the network itself
    scores them.
    """
    external: bool = True
    """Whether a site's own sums are left out of the classifier that judges it. false is the
    ablation.
    """
    memory: bool = True
    """Whether a row is judged by its mean score over all corrections. With false, its latest score
    is used.
    """
    weighting: bool = True
    """Whether a site is weighted by its estimated number of correct labels. With false, by its
    number of rows.
    """
    server_rate: float = Field(1.0, gt=0)
    """The server's learning rate."""
    server_momentum: float = Field(0.6, ge=0, lt=1)
    """The Nesterov momentum of the server's steps."""


class FedCorrSettings(StrategySettings):
    """The keys of FedCorr."""

    passes: int = Field(5, ge=1)
    """The number of passes over the sites in the first stage (T₁). They take at most a third of the
    rounds.
    """
    proximal: float = Field(5.0, ge=0)
    """The proximal weight β of the first stage. A site's squared distance from the shared network
    is weighted by β times its estimated noise.
    """
    mixup: float = Field(1.0, gt=0, le=1000)
    """The α of mixup in the first stage."""
    correct_rows: float = Field(0.5, ge=0, le=1)
    """The share π of a site's noisy rows, largest loss first, that one pass may relabel."""
    threshold: float = Field(0.5, ge=0, lt=1)
    """The probability θ that a new label must exceed."""
    clean_below: float = Field(0.1, ge=0, le=1)
    """The maximum estimated noise κ of a site that takes part in the second stage."""


class FedNoRoSettings(StrategySettings):
    """The keys of FedNoRo."""

    warm_up: float = Field(0.25, ge=0, le=1)
    """The share of the rounds before the noisy sites are identified. It is at least one round."""
    distillation: float = Field(0.8, ge=0, le=1)
    """The maximum weight λ of the shared model's predictions in the loss of a noisy site."""


class RoFLSettings(StrategySettings):
    """The keys of RoFL."""

    forget_rate: float | None = Field(None, ge=0, lt=1)
    """The share of each batch that is dropped as probably mislabelled. The default is the mean rate
    of the simulated noise (ρτ), and otherwise 0.2.
    """
    warm_up: float = Field(0.25, ge=0, le=1)
    """The share of the rounds over which the forget rate rises, and after which pseudo-labels are
    used.
    """
    centroid: float = Field(1.0, ge=0)
    """The weight in the loss of a confident row's distance from its class centroid."""
    entropy: float = Field(0.8, ge=0)
    """The weight in the loss of the predictions' entropy."""


class FedNedSettings(StrategySettings):
    """The keys of FedNed."""

    warm_up: float = Field(0.25, ge=0, le=1)
    """The share of the rounds, at the start, that is plain FedAvg."""
    public: str = "digits"
    """The built-in data set from which the server takes its images. For a table, the server draws
    random rows.
    """
    uncertainty: float = Field(1.2, ge=1)
    """A site's network counts as extremely noisy if its entropy exceeds this many times the mean.
    """
    threshold: float = Field(0.95, ge=0, lt=1)
    """The probability that a pseudo-label must exceed."""
    distil_steps: int = Field(5, ge=0)
    """The number of steps of negative distillation at the server in each round. 0 is the ablation.
    """
    server_rate: float = Field(1e-5, gt=0)
    """Adam's learning rate in negative distillation."""


class FedGRSettings(StrategySettings):
    """The keys of FedGR."""

    warm_up: float = Field(0.2, ge=0, le=1)
    """The share of the rounds before labels are refined and distillation from the moving average
    starts.
    """
    threshold: float = Field(0.9, ge=0, lt=1)
    """The probability that a pseudo-label must exceed."""
    noisy_above: float = Field(0.8, ge=0, le=1)
    """The estimated noise β from which a site's doubtful labels get no weight at all."""
    distillation: float = Field(1.0, ge=0)
    """The weight of distillation from the moving average of the site's network."""
    representation: float = Field(0.1, ge=0)
    """The weight of keeping a row's features close to those of the shared network."""


class FedProxSettings(StrategySettings):
    """The keys of FedProx."""

    proximal: float = Field(0.01, gt=0)
    """The weight μ of half the squared distance from the shared network."""


class FedAvgMSettings(StrategySettings):
    """The keys of FedAvg with server momentum, which sift also has."""

    server_rate: float = Field(1.0, gt=0)
    """The server's learning rate."""
    server_momentum: float = Field(0.7, ge=0, lt=1)
    """The momentum of the server's steps."""


class FedAdamSettings(StrategySettings):
    """The keys of FedAdam."""

    server_rate: float = Field(0.01, gt=0)
    """The server's learning rate η."""
    server_momentum: float = Field(0.9, ge=0, lt=1)
    """The decay β₁ of the server's first moment."""
    adaptivity: float = Field(1e-3, gt=0)
    """The constant τ that is added to the square root of the second moment."""


class TrimmedMeanSettings(StrategySettings):
    """The keys of the coordinate-wise trimmed mean."""

    faulty: float = Field(0.2, ge=0, lt=0.5)
    """The share β of the sites' values that is trimmed from each end."""


class KrumSettings(StrategySettings):
    """The keys of Krum."""

    faulty: float = Field(0.2, ge=0, lt=0.5)
    """The share of the sites that may be faulty (f / n)."""
    selected: int = Field(1, ge=1)
    """The number m of networks that are selected and averaged. Above 1, this is Multi-Krum."""
