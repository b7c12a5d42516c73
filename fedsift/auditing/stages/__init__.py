"""The five stages of the audit. They work on plain arrays, and know nothing of messages.

1. `features` turns rows into vectors.
2. `scores` holds class scores for each row. `leave_one_out` makes them without the row's label.
3. `noise` fits a noise matrix to them, and `bounds` says how many labels are surely wrong.
   `assessment` joins the two, over any number of sites.
4. `feedback` corrects the probabilities by decisions, and `sampling` gives an interval.
5. `verdicts` chooses keep, review, relabel or fill.

At a site, `Scores` and labels make a `JudgedSite`. With the sites' `Assessment` it gives `Beliefs`,
which decisions may correct, and those give `Verdicts`.

`thresholds` has the numbers that decide what is claimed. `calibration` is for the model.
"""
