"""The maths of DPCLS. Start at `solver`; `candidate_sets` is its form across sites."""
