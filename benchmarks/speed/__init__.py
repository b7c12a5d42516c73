"""Benchmarks of time and memory.

`peers` starts `floor` and the ``on_*`` modules as processes. They share `work` and `loads`.
"""
