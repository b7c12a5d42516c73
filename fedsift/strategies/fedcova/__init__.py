"""FedCova, as published. Start at `strategy`, which has the round.

`tasks` is what a site does in it, and `model` what a site is sent. `corrector` chooses the sites
and rows that are relabelled. `withheld` says what privacy keeps out of the covariances.
"""
