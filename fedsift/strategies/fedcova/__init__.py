"""FedCova, as published. Start at `algorithm`, which has the paper's round.

- `strategy` plays that round over a federation, and `tasks` is what a site does in it.
- `corrector` chooses the sites and the rows that are relabelled.
- `model` is what a site is sent. It also builds the external classifier that judges the site.
- `withheld` says what the privacy limits keep out of the covariances.

`strategies.private` and `fedsift.flower` hold what differs under differential privacy, and in a
Flower app of your own.
"""
