"""The audit across sites: the tasks that carry its sums, and the server code that calls them.

The maths is in `auditing.stages`, whose first page explains the five stages and their words. A task
applies a stage to one site's rows, and returns sums. The server adds them up, and sends what
follows from the totals with its next request.

Start at `server.audit_sites`. It makes these exchanges, in this order:

    stage       task              the sites send                 the server derives
    features    judge_inputs      sums of the columns            the features φ
    scores      judge_gram        Σ φφᵀ, Σ φyᵀ, local weights    two regressions
                judge_errors      the errors of both             their blend
    noise       judge_survey      how well each sharpness fits   the `Summary`
                judge_tallies     counts of disputes             the `Assessment`
    feedback    teach_weights, teach_moments, teach_precision    the `Correction`
    verdicts    audit             totals of the verdicts         the figures of result.json

The first five fit the *kernel judge*. If the trained model is the judge, `model_survey` and
`model_tallies` take their place. Feedback needs decisions and the kernel judge. Under differential
privacy there is only `audit_privately`, which sends nothing. No row's score or verdict leaves its
site: scores wait in the site's state, and verdicts go to its audit.csv.

At the server:
    server: The whole audit, and the choice of its judge.
    judge: Stages 1 to 3, for either judge.

At a site:
    inputs: Stage 1, the rows as vectors.
    regression: Stages 1 and 2, the tasks. `site_regression` does their arithmetic.
    scores: Stage 2, the scores of either judge.
    noise: Stage 3, the tasks.
    teaching: Stage 4, the tasks, and the few lines at the server that call them.
    opinion: What stages 2 to 4 conclude about each row.
    audit: Stage 5, the task.
    alone: No stage. The last task also compares the shared model with one of the site's own.
"""
