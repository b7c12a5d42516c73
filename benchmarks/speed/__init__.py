"""Benchmarks of time and memory.

`peers` starts `floor` and the ``on_*`` modules as processes. They share `work` and `loads`.
`exchanges` runs the app in `stock_flower` beside fedsift's deployment.
"""
