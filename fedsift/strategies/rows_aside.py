"""Set some of a site's training rows aside, to test a network on rows that it has not learned."""

from fedsift.core.arrays import Mask
from fedsift.core.seeds import generator
from fedsift.core.site import Site


def draw_rows_aside(site: Site, purpose: str, share: float) -> Mask:
    """Mark a random sample of a site's n rows, which is the same in every round.

    A group's rows are drawn together. A row whose label a person has decided is never drawn, as it
    is worth more in training.

    Args:
        site: The site.
        purpose: Keys the draw, so that samples for different purposes are independent.
        share: Each row's probability of being drawn.
    """
    draws = generator(site.seed, purpose, site.name).random(len(site.evidence))
    if site.groups:
        draws = draws[site.groups.firsts]
    is_drawn: Mask = draws < share
    if site.fixed is not None:
        is_drawn &= ~site.fixed
    return is_drawn
