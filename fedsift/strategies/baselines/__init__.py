"""Published strategies to compare with, a file for each, and the two reference lines.

Start with `fedprox`, the shortest that has a task of its own. They use only what `fedsift.plugin`
offers and the maths in `fedsift.methods`, so any of them can be copied as the start of a plug-in.
"""
