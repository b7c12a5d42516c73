"""The maths of the audit, in five stages. They work on plain arrays, and send no messages.

The audit scores each row with a classifier that, where possible, never saw the row's label. It then
asks whether a disagreement is the classifier's mistake or the label's. Read in this order:

1. Features. `features` turns rows into vectors. Raw images pass through `texture` first.
2. Scores. `leave_one_out` fits a ridge regression to the vectors, and predicts each row without its
   own label. `scores` puts those predictions, or a trained model's logits, on one scale.
3. Noise. `noise` fits a model of how labels go wrong, which gives each label's probability of being
   wrong. `bounds` proves how many are wrong, without relying on that model. `judged_site` applies
   both at one site, and `assessment` holds the totals over all sites that this needs.
4. Feedback. `feedback` corrects the probabilities from a person's decisions. `sampling` orders the
   review queue, so that those decisions also give an interval for the share of wrong labels.
5. Verdicts. `beliefs` collects the results of stages 3 and 4, and `verdicts` turns them into an
   action for each row: keep, review, relabel or fill. `copies` finds equal rows with unlike labels.

At each site, the data takes this path:

    Scores and labels             -> JudgedSite
    sums over all JudgedSites     -> Assessment     the same at every site
    JudgedSite and Assessment     -> Beliefs
    Beliefs and a Correction      -> Beliefs        only if there are decisions
    Beliefs                       -> Verdicts

`thresholds` has the constants that decide what is claimed. `calibration` is no stage: it uses the
audit's results to calibrate the trained model.

Words:
    judge: The classifier that scores the rows: the leave-one-out regression, or the trained model.
    single label: Evidence that names exactly one class, unlike a candidate set or a missing label.
    dispute: A row whose label is not the judge's first choice. Either of the two may be wrong.
    prior, posterior: A row's class probabilities before and after its label is taken into account.
    suspicion: The posterior probability that a row's label is wrong.
    noise matrix: The probability of each label, given the true class. Each site has its own.
    trust: The weight of the noise model that all sites share, against each site's own model.
    held-out rows: A site's last rows, which are audited but not trained on. ``held`` counts them.
    jitter: Noise that a site adds to a sum, so that no single row can be read out of it.
    sureness: How confident the judge is of its first choice, whatever the label.
    tally, level, zone: A table of rows counted by sureness and by their label's rank; see `bounds`.
    decision: A person's answer on a row in a review. A verdict is the audit's own answer.

In shapes, n counts rows, C classes, d the columns of a row, and D the features made from them.
"""
