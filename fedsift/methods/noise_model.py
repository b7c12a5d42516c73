"""How a site's given labels relate to a classifier's scores, fitted by EM.

A row's true class y is drawn from softmax(scores / temperature + biases), and its given label
from row y of the site's confusion matrix. The temperature calibrates the classifier, and the
biases adapt it to the site's mix of classes. No true label is needed: a classifier errs mostly
where it is unsure, while a labeller also errs where it is sure.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

PASSES = 50
PRIOR_ROWS = 10.0
CLEAN_ROWS = 1.0


@dataclass(frozen=True)
class NoiseModel:
    temperature: float
    biases: Tensor  # C
    confusion: Tensor  # C × C; true class, then given label

    def prior(self, scores: Tensor) -> Tensor:
        """Return the n × C class probabilities before any label is seen."""
        return (scores.double() / self.temperature + self.biases).softmax(1)

    def posterior(self, scores: Tensor, labels: Tensor) -> Tensor:
        """Return the class probabilities given each row's label too, if it is not negative."""
        likelihood = self.confusion.T[labels].where(labels[:, None] >= 0, 1)
        return (scores.double() / self.temperature + self.biases + likelihood.log()).softmax(1)


def fit_noise_model(scores: Tensor, labels: Tensor) -> NoiseModel:
    classes = scores.shape[1]
    known = labels >= 0
    s, labels = scores[known].double(), labels[known]
    s = s - s.max(1, keepdim=True).values
    given = torch.nn.functional.one_hot(labels, classes).double()
    eye = torch.eye(classes, dtype=torch.float64)
    mix = (given.sum(0) + 0.5) / (len(labels) + 0.5 * classes)
    t = float(-s.topk(2).values[:, 1].median()) / 3 + 1e-6
    model = NoiseModel(t, mix.log(), 0.7 * eye + 0.3 * mix)
    for _ in range(PASSES):
        q, p = model.posterior(s, labels), model.prior(s)
        joint = q.T @ given
        rate = 1 - (joint.trace() + 1) / (len(labels) + 1.01)
        joint = joint + PRIOR_ROWS * ((1 - rate) * eye + rate * mix)
        mean = (p * s).sum(1, keepdim=True)
        step = ((q - p) * s).sum() / ((p * (s - mean) ** 2).sum() + 1e-9) * model.temperature
        model = NoiseModel(
            model.temperature / float(1 + step.clamp(-0.3, 0.3)),
            model.biases,
            joint / joint.sum(1, keepdim=True),
        )
    return model
