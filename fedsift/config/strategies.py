"""The strategies' own keys. They stand apart from the code, so that a refusal need not load it."""

from typing import Literal

from pydantic import Field

from fedsift.config.schema import StrategySettings

_LEAST_TOLERANCE = 0.01  # with none at all, a class of few rows has no log-determinant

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
"""What ``strategy.published`` stands for. The other keys' defaults are the paper's already."""


class FedCovaSettings(StrategySettings):
    published: bool | None = None
    """Take the paper's network, optimiser, rounds and corrector for every key that is not set."""
    tolerance: float = Field(2.0, ge=0, le=1000)
    """The error tolerance e; e / d is added to every covariance. 0 is the ablation."""
    anchor: float = Field(0.01, ge=0, le=1000)
    """The weight of the global class covariances in the loss."""
    anchor_momentum: float = Field(0.7, ge=0, lt=1)
    """How much of their moving average is kept each round."""
    sample: int = Field(16, ge=0)
    """Between corrections, a class's covariance rests on about this many times d rows; 0 is all."""
    classifier: Literal["subspace", "gaussian"] = "subspace"
    """The rule that turns covariances into class scores."""
    alpha: float = Field(2.0, ge=0.5, le=6)
    """The subspace rule's exponent; 1 is the Mahalanobis distance."""
    means: bool = False
    """Ablation: centre each class on its mean in the classifier and the corrector."""
    corrector: bool = True
    """Whether sites relabel rows during training. false is the ablation."""
    correct_start: float = Field(0.42, ge=0, le=1)
    """The share of the rounds after which correction starts."""
    corrections: int = Field(10, ge=1)
    """How many corrections are spread over the remaining rounds."""
    correct_sites: float = Field(0.5, gt=0, le=1)
    """The share of sites, noisiest first, that relabel in one correction."""
    external: int | None = Field(None, ge=0)
    """Only so many of the noisiest sites are judged without their own covariances; else all."""
    correct_rows: float = Field(0.5, gt=0, le=1)
    """The share of a site's disputed rows, most confident first, that it relabels."""
    threshold: float = Field(0.5, ge=0, lt=1)
    """The probability that a new label must exceed."""
    temperature: float | None = Field(None, gt=0)
    """The corrector's softmax temperature (published: 10, for d = 128); else calibrated."""
    guard: bool = True
    """Relabel only rows that are probably wrong, and only once a site vouches for the model."""

    def ridge(self, dim: int) -> float:
        """Return t = e / d."""
        return max(self.tolerance, _LEAST_TOLERANCE) / dim

    def correction_rounds(self, rounds: int) -> set[int]:
        """Return the rounds that end in a correction. For 500: 210, 239, ..., as published."""
        first = self.correct_start * rounds
        step = (rounds - first) / self.corrections
        due = {round(first + number * step) for number in range(self.corrections)}
        # Round 1 is left out, as its moments are those of the untrained encoder.
        return {r for r in due if self.corrector and 1 < r < rounds}


class FedCovaPlusSettings(StrategySettings):
    common_target: bool = True
    """Whether the classifier's weights are fixed class targets; not for a pretrained network."""
    tilt: bool = True
    """Whether a site adds the logarithm of its mix of classes to the logits in training."""
    corrector: bool = True
    """Whether sites fit noise matrices, and train through them. false is the ablation."""
    correct_every: int = Field(3, ge=1)
    """The rounds from one correction to the next. Each passes over the rows of all sites."""
    blend: float = Field(0.6, ge=0, le=1)
    """The weight in the loss that the corrector's own probabilities reach in the last round."""
    covariances: bool = True
    """Whether the aggregated covariance scores the labels. With false, the network itself does."""
    external: bool = True
    """Whether a site is judged without its own sums. false is the ablation."""
    memory: bool = True
    """Whether a row is judged by its mean score over the corrections, or by its latest."""
    weighting: bool = True
    """Whether a site weighs as much as it has right labels. With false, as much as it has rows."""
    server_rate: float = Field(1.0, gt=0)
    """The server's step size."""
    server_momentum: float = Field(0.6, ge=0, lt=1)
    """Nesterov's momentum in the server's steps."""


class FedCorrSettings(StrategySettings):
    passes: int = Field(5, ge=1)
    """T₁, the passes of the first stage; at most a third of the rounds."""
    proximal: float = Field(5.0, ge=0)
    """β; times a site's estimated noise, the weight of its squared distance in those passes."""
    mixup: float = Field(1.0, gt=0, le=1000)
    """α of mixup in those passes."""
    correct_rows: float = Field(0.5, ge=0, le=1)
    """π, the share of a site's noisy rows, largest loss first, that a pass may relabel."""
    threshold: float = Field(0.5, ge=0, lt=1)
    """θ, the probability that a new label must exceed."""
    clean_below: float = Field(0.1, ge=0, le=1)
    """κ, the estimated noise up to which a site takes part in the second stage."""


class FedNoRoSettings(StrategySettings):
    warm_up: float = Field(0.25, ge=0, le=1)
    """The share of the rounds, and one at least, before the noisy sites are identified."""
    distillation: float = Field(0.8, ge=0, le=1)
    """The greatest weight λ that the shared model's opinion gets at a noisy site."""


class RoFLSettings(StrategySettings):
    forget_rate: float | None = Field(None, ge=0, lt=1)
    """The share of each batch that is dropped; ρτ under simulated noise, else 0.2."""
    warm_up: float = Field(0.25, ge=0, le=1)
    """The share of the rounds over which that share rises, and before pseudo-labels are used."""
    centroid: float = Field(1.0, ge=0)
    """The weight of a confident row's distance from its centroid."""
    entropy: float = Field(0.8, ge=0)
    """The weight of the predictions' entropy."""


class FedNedSettings(StrategySettings):
    warm_up: float = Field(0.25, ge=0, le=1)
    """The share of the rounds that is plain FedAvg."""
    public: str = "digits"
    """The built-in set that the server's images come from. For a table, it draws random rows."""
    uncertainty: float = Field(1.2, ge=1)
    """A network is extremely noisy if its entropy is above this many times the mean."""
    threshold: float = Field(0.95, ge=0, lt=1)
    """The probability that a pseudo-label must exceed."""
    distil_steps: int = Field(5, ge=0)
    """The server's steps of negative distillation in a round. 0 is the ablation."""
    server_rate: float = Field(1e-5, gt=0)
    """Their step size, under Adam."""


class FedGRSettings(StrategySettings):
    warm_up: float = Field(0.2, ge=0, le=1)
    """The share of the rounds before labels are refined and the moving average teaches."""
    threshold: float = Field(0.9, ge=0, lt=1)
    """The probability that a pseudo-label must exceed."""
    noisy_above: float = Field(0.8, ge=0, le=1)
    """β, the estimated noise from which a site's doubtful labels get no weight at all."""
    distillation: float = Field(1.0, ge=0)
    """The weight of the opinion of the site's moving average of its network."""
    representation: float = Field(0.1, ge=0)
    """The weight of keeping a row's features near the shared network's."""


class FedProxSettings(StrategySettings):
    proximal: float = Field(0.01, gt=0)
    """μ, the weight of half the squared distance from the shared network."""


class FedAvgMSettings(StrategySettings):
    server_rate: float = Field(1.0, gt=0)
    """The server's step size."""
    server_momentum: float = Field(0.7, ge=0, lt=1)
    """How much of the last step the server keeps."""


class FedAdamSettings(StrategySettings):
    server_rate: float = Field(0.01, gt=0)
    """η, the server's step size."""
    server_momentum: float = Field(0.9, ge=0, lt=1)
    """β₁."""
    adaptivity: float = Field(1e-3, gt=0)
    """τ, which is added to the root of the second moment."""


class TrimmedMeanSettings(StrategySettings):
    faulty: float = Field(0.2, ge=0, lt=0.5)
    """β, the share of the sites that is cut from each end."""


class KrumSettings(StrategySettings):
    faulty: float = Field(0.2, ge=0, lt=0.5)
    """f / n, the share of the sites that may be faulty."""
    selected: int = Field(1, ge=1)
    """m, how many networks are kept and averaged. Above 1, this is Multi-Krum."""
