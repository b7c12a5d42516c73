"""The audit: which labels are wrong, and how much of that can be known.

`stages` has its maths, as functions on arrays. `tasks` carries their sums between the sites and
the server. Start with `stages/__init__.py`.
"""
