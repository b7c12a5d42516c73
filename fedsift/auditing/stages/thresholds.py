"""The constants that decide what the audit claims and does, each with its reason."""

# What is claimed. `bounds` explains the two bounds, and levels and zones.

CONFIDENCE = 0.95
"""The confidence of each of the two bounds, for all sites together. The larger one is reported."""

SITE_ALLOWANCE = 2
"""The factor by which the judge's odds of an error may be higher at one site than at cleaner ones.

It applies to equally sure rows, on top of what the site's mix of classes explains. It is needed
because the columns are more informative at some sites than at others."""

MIN_THINNING = 0.2
"""The lowest ratio assumed between the judge's errors per class in the far and the middle zone.

On clean labels of many classes, that ratio is 0.1 to 0.2 however good the judge is."""

FEW_DISPUTES = 0.05
"""The share of disputed labels below which little noise can hide, so that an estimate is given."""

MIN_KAPPA = 0.5
"""The Cohen's κ from which agreement between the judge and the labels is informative.

A judge that always predicts the most common class may agree with most labels, but its κ is 0."""

MIN_LOG_LIKELIHOOD_GAIN = 3
"""The gain that shows scores to be better than chance. Useless ones reach it once in 100 runs."""

# What is done to a row.

RELABEL_PRECISION = 0.9
"""The share of right changes that the data must show among the rows that may be relabelled."""

RELABEL_MARGIN = 3
"""The number of standard deviations by which those rows must clear `RELABEL_PRECISION`."""

RELABEL_ABOVE = 0.99
"""The confidence that each relabel needs where there are too few of them for `RELABEL_MARGIN`."""

REVIEW_ABOVE = 1 / 3
"""The suspicion above which a label is worth checking: at least every third one is wrong."""

FILL_ABOVE = 0.5
"""The confidence above which a missing label is filled: one class beats all others together."""

MIN_ROWS_TO_VERIFY = 5
"""The number of rows of a class that other sites must hold before they can overrule its labels."""

# The priors of the noise model. `noise` explains β, r and the two fits.

USUAL_SHARPNESS = 3.5
"""The β that fits least-squares scores when classes are well separated."""

SHARPNESS_SPREAD = 0.5
"""The standard deviation of the prior on log β. It matters only where there are few rows."""

RATE_DECAY = 5
"""The prior on a site's noise rate r falls as exp(−5r), so in doubt the labels are believed."""

MIX_PRIOR_ROWS = 3
"""The pseudo-rows that pull a site's class mix towards the federation's. Few, as mixes differ."""

MATRIX_PRIOR_ROWS = 30
"""The pseudo-rows that pull a noise matrix towards even noise, so one dispute makes no pattern."""

OVERLAP_ALLOWANCE = 3
"""How much apparent noise can come from classes that merely overlap.

They give up to about 1 + 3 / (C − 1) labels that seem wrong, for each error that the judge expects
of itself. Beyond that ratio, the judge is trusted: see `Assessment.trust`."""

MIN_SHARED_WEIGHT = 0.1
"""The minimum weight of the shared noise model in a posterior, even if the judge is not trusted.

It is enough to rank the labels that the site's own model believes, and too small to flag one."""
