"""The maths of FedCova (Zhong, Yuan and Zhang, arXiv 2603.04062), and of fedcova-plus.

FedCova tells classes apart by the covariance of their features, and not by their means, which
wrong labels drag around. `strategies.fedcova.algorithm` has the round, which uses these parts:

- `covariance.Moments` are each class's count and Σ zzᵀ. Sites send them, and the server adds them.
- `coding_rate.CodingRateLoss` is the loss on which a site trains the encoder.
- `covariance.CovarianceClassifier` turns the total moments into class scores.
- `covariance.Moments.without` subtracts one site's moments, so that the others judge its labels.

fedcova-plus is fedsift's variant. `discriminant` has its classifier, and `plus` its class targets
and the weights of its corrections.
"""
