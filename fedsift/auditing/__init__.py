"""The audit, which finds the labels that are probably wrong and says how many it can prove wrong.

`stages` has the maths, as functions on arrays. `tasks` runs them at the sites and sends their sums
to the server. Start with `stages/__init__.py`, which explains the five stages and their words. Then
`tasks/__init__.py` lists what is exchanged for each.
"""
