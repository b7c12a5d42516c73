"""How fedcova-plus weighs the scores of its successive corrections.

The external classifier leaves a site's sums out, but the network behind the features has trained
on that site's labels. With few rows it soon memorises the wrong ones, which then seem right. That
shows: the noise model finds fewer wrong labels than it did before. So a row is judged by a mean of
its scores, in which such corrections count for little.
"""

_POWER = 4  # a correction that finds a sixth fewer wrong labels weighs half as much
_FEW_WRONG = 0.02  # a share of the labels, below which a difference says little


def score_weight(earlier_corrections: int, wrong_share: float) -> float:
    """Return a correction's weight. Other things equal, a later network knows more."""
    return (earlier_corrections + 1) * (wrong_share + _FEW_WRONG) ** _POWER
