"""A deployed run, whose sites have data that the server cannot see.

Start with `server` and `host`, which are its two ends. `protocol` is what they say to each other,
and `rules` is what a site insists on. Before training, `decisions` finds each site's. After it come
`scoring` and the `handover` of the model. Throughout, `recording` notes the progress.
"""
