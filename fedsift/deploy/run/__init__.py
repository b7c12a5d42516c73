"""A deployed run, whose sites have data that the server cannot see.

Start with `server` and `host`, which are its two ends. `protocol` is what they say to each other,
`rules` is what a site insists on, and `localising` puts its own files into the run's description.

Before training, `decisions` finds each site's. After it come `scoring`, with the sites'
`scoring_tasks`, and the `handover` of the model. Throughout, `recording` notes the progress.
"""
