"""The maths of FedCova (Zhong, Yuan and Zhang, arXiv 2603.04062), and of fedcova-plus.

FedCova tells classes apart by the covariance of their features, and not by their means, which
wrong labels drag around. Its parts, in the order of a round:

1. A site trains the encoder on `coding_rate.CodingRateLoss`.
2. It sums each class's count and covariance, as `covariance.Moments`, and the server adds them up.
3. `covariance.CovarianceClassifier` turns the total into class scores.
4. The external corrector judges a site's labels by all other sites: `covariance.Moments.without`.

fedcova-plus is fedsift's variant. `discriminant` has its classifier, and `plus` its class targets
and the weights of its corrections.
"""
