"""Carry a strategy's calls to the sites, and their replies back, over Flower and Ray.

Start with `federation`, which turns a task into calls, and checks and sums the replies. Below it,
`transport` finds the nodes and delivers the messages through a Flower grid: a SuperLink's in a
deployment, and one over `workers` in a simulation. `internals` has every use of what Flower and
Ray do not document.
"""
