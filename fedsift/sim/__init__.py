"""Simulation: true labels, partitions, noise and scoring. Sites and strategies cannot import it."""
