"""sift: judge every label first, and then train on the given labels through the noise matrices.

Start at `strategy`, which has the steps from top to bottom. Each other file has the tasks of some
steps, with their maths:

    labels    Step 1: what each label says of its row's class, by the audit's kernel judge.
    linear    Step 2: the logistic regression.
    network   Steps 3 and 4: the network's rounds, and its blend with that regression.

`auditing.stages` explains the judge, and words such as prior, posterior and noise matrix.
"""
