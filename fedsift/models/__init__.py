"""The networks, their training, and the use of a stored model.

Start at `networks.network`. `training` takes the steps, and `inference` predicts and exports.
`spec` describes a stored model. `device` and `pinning` make computations repeatable.
"""
