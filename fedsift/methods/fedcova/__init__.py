"""The maths of FedCova (arXiv 2603.04062), and of fedcova-plus.

`covariance` has the class covariances and the paper's classifier, and `coding_rate` its loss.
`discriminant` has the classifier of fedcova-plus, `targets` its common target, and `memory` the
weights of its mean scores.
"""
