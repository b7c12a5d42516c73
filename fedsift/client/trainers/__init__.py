"""Trainers, which decide what a site does with its rows.

Start with `losses`, whose trainers are a few lines each. The papers' trainers are `dpcls`,
`labelprop`, `pta` and `clex`, with their maths in `fedsift.methods`. They use only what
`fedsift.plugin` offers, so any of them can be copied as the start of a plug-in.

Four modules are framework. `choice` picks a site's trainer, `exchanges` runs the trainers' own
exchanges from the server, and `base` and `shallow` hold what `fedsift.plugin` offers to trainers.
"""
