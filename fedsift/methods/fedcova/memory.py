"""How fedcova-plus weighs the scores of its successive corrections.

The external classifier leaves a site's sums out, but the network behind the features has trained
on that site's labels. With few rows it soon memorises the wrong ones, which then seem right. A few
*probe* rows never train, and show that: the scores dispute more of their labels than of the rest.
So a row is judged by a mean of its scores, in which such corrections count for little.
"""

from typing import Any

from numpy.typing import NDArray

_MAX_PROBE_SHARE = 0.05
_MAX_PROBE_ROWS = 500  # over all sites
_PRIOR_ROWS = 5  # that draw the probe's disputes to those of the other rows
_POWER = 8  # a network that has memorised a twelfth of the disputes away weighs half as much


def probe_share(labelled_rows: int) -> float:
    """Return the share of the federation's labels that never trains."""
    return min(_MAX_PROBE_SHARE, _MAX_PROBE_ROWS / max(labelled_rows, 1))


def score_weight(number: int, disputes: NDArray[Any], rows: NDArray[Any]) -> float:
    """Return the weight of correction ``number``, from 1. A later network knows more.

    Args:
        disputes: The labels that its scores dispute: of the rows that train, and of the probe.
        rows: How many labels each of the two has.
    """
    trained_rate = (disputes[0] + 1) / (rows[0] + 1)
    probe_rate = (disputes[1] + _PRIOR_ROWS * trained_rate) / (rows[1] + _PRIOR_ROWS)
    return float(number**2 * min(trained_rate / probe_rate, 1) ** _POWER)
