"""The maths of DPCLS, which learns from candidate sets.

Start at `solver`, the paper's algorithm. `candidate_sets` is its form across sites.
"""
