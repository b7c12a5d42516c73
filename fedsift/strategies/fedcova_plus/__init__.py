"""fedcova-plus, our improved FedCova. Start at `strategy`, which has the round and its six steps.

- `covariances` has step 1, the sums of the features, and what privacy allows of them.
- `model` is what a site is sent. It builds the external classifier of step 2.
- `correction` has a site's tasks in steps 2 to 4.
- `training` has its task in step 5.

The maths is in `methods.fedcova.discriminant` and `methods.fedcova.plus`, and the noise model in
`auditing.stages`.
"""
