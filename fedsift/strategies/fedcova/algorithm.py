"""FedCova (Zhong, Yuan and Zhang, arXiv 2603.04062): classes told apart by their covariances.

Wrong labels drag a class's mean around, so FedCova describes each class by the covariance of its
features. Write z for a row's d features at unit length, and m_j for the number of rows of class j
at all sites. The ridge t = e / d is added to the diagonal of every covariance, where e is the error
tolerance ``strategy.tolerance``. A round has four steps:

1. Each site k counts the rows of each class, and sums their zzᵀ. These are its *moments*. It then
   trains the encoder on the covariance loss (`covariance_loss`).

2. The server aggregates the covariances, and updates their moving averages G_j (`aggregate`). These
   are the *anchors*: the next round's loss includes them, so that all sites pull a class in the
   same directions. The momentum is ``strategy.anchor-momentum``, by default 0.7:

       Σ_j = Σ_k Σ_{z of class j at site k} zzᵀ / m_j
       G_j ← 0.7 G_j + 0.3 Σ_j

   The covariances are also the classifier (`classifier_for`):

       score_j(z) = −(zᵀ(Σ_j + tI)^(−α) z)^(1/α)

3. In some rounds, each site's labels are judged by the *external* classifier, that of all other
   sites. The sites where it disagrees with the largest share of the labels take new labels from it
   (`corrector`). With Σ_j^k for site k's own covariance, and p for its share of class j's rows:

       Σ_j^(−k) = (Σ_j − p Σ_j^k) / (1 − p)

4. The server averages the encoders by the sites' rows, as FedAvg does.

By default there are ten corrections, spread evenly over the last 58% of the rounds. The first and
the last round never have one (`FedCovaSettings.correction_rounds`).

This file sends no messages, and runs only steps 2 and 3, in `server_step`. `strategy.FedCova.round`
has all four steps in order, and `tasks.train` is step 1 at a site.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from fedsift.config.strategies import FedCovaSettings
from fedsift.methods.fedcova.coding_rate import CodingRateLoss
from fedsift.methods.fedcova.covariance import CovarianceClassifier, Moments, class_scores
from fedsift.strategies.fedcova.corrector import Disagreement, choose_sites


@dataclass(frozen=True)
class Covariances:
    """What the server knows of the classes.

    Attributes:
        moments: Each class's count and Σ zzᵀ over the sites, whose ratio is Σ_j.
        anchors: C × d × d, the moving averages G_j.
    """

    moments: Moments
    anchors: Tensor


@dataclass(frozen=True)
class ServerStep:
    """The result of steps 2 and 3.

    Attributes:
        covariances: The new covariances.
        corrections: The sites that are to adopt their proposed labels, each with the number of
            labels that it will change. None in a round without a correction.
    """

    covariances: Covariances
    corrections: dict[str, int] | None = None

    def metrics(self) -> dict[str, int]:
        """Return the round's figures on its correction, if it had one."""
        if self.corrections is None:
            return {}
        return {
            "correcting_sites": len(self.corrections),
            "relabelled": sum(self.corrections.values()),
        }


def server_step(
    settings: FedCovaSettings,
    previous: Covariances,
    summed: Moments,
    *,
    number: int,
    rounds: int,
    sites: list[str],
    ask_sites: Callable[[Moments, list[str], bool], dict[str, Disagreement]],
) -> ServerStep:
    """Take steps 2 and 3: aggregate the covariances, and correct labels if that is due.

    Args:
        settings: FedCova's settings.
        previous: The covariances after the round before.
        summed: The sum of the moments that the sites have sent in this round.
        number: This round's number, from 1.
        rounds: The number of rounds in the run.
        sites: The sites whose labels a correction would judge.
        ask_sites: Called as ``ask_sites(moments, sites, external)``. It sends the federation's
            moments to those sites, and returns each one's `Disagreement` from `corrector.propose`.
            If ``external`` is true, a site first subtracts its own part from the moments.
    """
    covariances = aggregate(settings, previous, summed)
    if not is_correction_round(settings, number, rounds, len(sites)):
        return ServerStep(covariances)
    corrections = choose_sites(settings, sites, partial(ask_sites, covariances.moments))
    return ServerStep(covariances, corrections)


def aggregate(settings: FedCovaSettings, previous: Covariances, summed: Moments) -> Covariances:
    """Take step 2. A class of which this round's sites have no rows keeps its earlier moments."""
    moments = summed.filled_from(previous.moments)
    return Covariances(moments, moved_anchors(settings, previous.anchors, moments))


def moved_anchors(settings: FedCovaSettings, anchors: Tensor, moments: Moments) -> Tensor:
    """Return the moving averages G (C × d × d) after one more round.

    A class whose anchor is still zero starts from its covariance.
    """
    has_anchor = anchors.flatten(1).any(1)
    momentum = settings.anchor_momentum * has_anchor[:, None, None]
    return momentum * anchors + (1 - momentum) * moments.covariances()


def is_correction_round(
    settings: FedCovaSettings, number: int, rounds: int, site_count: int
) -> bool:
    """Say whether a round has step 3. A lone site has no others to judge it."""
    return number in settings.correction_rounds(rounds) and site_count > 1


def covariance_loss(settings: FedCovaSettings, weighted_anchors: Tensor) -> CodingRateLoss:
    """Return the loss of step 1, given the C × d × d anchors times ``strategy.anchor``."""
    return CodingRateLoss(weighted_anchors, settings.ridge(weighted_anchors.shape[-1]))


def classifier_for(settings: FedCovaSettings, moments: Moments) -> CovarianceClassifier:
    """Return the module that takes n × d features to n × C class scores."""
    ridge = settings.ridge(moments.scatters.shape[-1])
    return CovarianceClassifier.fit(moments, ridge, settings.classifier, settings.alpha)


def scores_for(settings: FedCovaSettings, moments: Moments, features: Tensor) -> Tensor:
    """Return the scores that `classifier_for` would give. For a single use, this is faster."""
    ridge = settings.ridge(features.shape[1])
    return class_scores(features, moments, ridge, settings.classifier, settings.alpha)
