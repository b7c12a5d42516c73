"""Simulated sites: how rows are shared among them, and the noise that their labels get.

Start at `simulation`, which opens a run, and then `dataset`, which adds the partition and the noise
to the data's pipeline. A simulation knows the true labels, so no method can import this package.
"""
