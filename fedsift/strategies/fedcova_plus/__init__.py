"""fedcova-plus, our improved FedCova. Start at `strategy`, which has the round.

`model` is what a site is sent, with the external classifier. `correction` has a site's steps of a
correction, and `training` its training.
"""
