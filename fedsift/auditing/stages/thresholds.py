"""The numbers that decide what the audit claims and does, each with its reason."""

# What is claimed.

CONFIDENCE = 0.95
"""Of each of the two bounds, for all sites together. The larger one is reported."""

SITE_ALLOWANCE = 2
"""How many times the judge's odds of an error may be higher at one site than at the cleaner ones,
on equally sure rows and beyond what its mix of classes explains. Columns say more at some sites."""

LEAST_THINNING = 0.2
"""Per class, assume at least so many of the judge's errors in the far ranks for each one in the
middle ranks. On clean labels of many classes, it is 0.1 to 0.2 however good the judge is."""

FEW_DISPUTES = 0.05
"""A share of disputed labels below which little noise can hide, so that an estimate is given."""

LEAST_KAPPA = 0.5
"""Cohen's κ from which agreement means something. Always naming the commonest class gives 0."""

LEARNED_ABOVE = 3
"""The gain in log likelihood that shows scores to beat chance. Chance gives it once in 100 runs."""

# What is done to a row.

RELABEL_PRECISION = 0.9
"""The least precision that the data must show for the rows from which relabels are chosen."""

RELABEL_MARGIN = 3
"""The standard deviations by which chance must be unable to take them below that precision."""

RELABEL_ABOVE = 0.99
"""Where relabels are too few for such a margin, each must by itself be this probable."""

REVIEW_ABOVE = 1 / 3
"""The suspicion from which a look is worth while: every third such label is wrong."""

FILL_ABOVE = 0.5
"""The confidence from which a missing label is filled: the class beats all others together."""

LEAST_WITNESSES = 5
"""The rows of a class at other sites that it takes for their opinion on that class to count."""

# The priors of the noise model.

USUAL_SHARPNESS = 3.5
"""The β that fits least-squares scores when classes are well separated."""

SHARPNESS_SPREAD = 0.5
"""The deviation of the prior on log β. It matters only where there are few rows."""

RATE_DECAY = 5
"""The prior on a site's noise rate r falls as exp(−5r): in doubt, labels are believed."""

MIX_PRIOR_ROWS = 3
"""The pseudo-rows that draw a site's mix of classes to the federation's. Mixes often differ."""

MATRIX_PRIOR_ROWS = 30
"""The pseudo-rows that draw a noise matrix to even noise. One dispute is no pattern."""

OVERLAP_ALLOWANCE = 3
"""Classes that merely overlap give up to about 1 + 3 / (C − 1) labels that seem wrong, for each
error that the judge expects of itself. Beyond that ratio, it is taken at its word."""

LEAST_SHARED_WEIGHT = 0.1
"""The weight of the shared noise matrix where the judge is not trusted. It orders the labels that
the site's own matrix believes, and is too small to flag one."""
