"""The methods' maths, on arrays and tensors. Nothing here does I/O or knows of Flower or Ray.

Start at the paper that you have beside you: `fedcova`, `dpcls`, `label_propagation`, `pta` or
`clex`. The rounds that call these functions are in `strategies` and `client.trainers`.

The other modules are shared parts: `losses`, `averaging`, `ridge` and `logistic` regression,
Gaussian `mixture` models, the graph of nearest `neighbours`, `quantiles` and `triangles`.

In all of them, n is the number of rows, m that of a batch, C of classes and d of features.
"""
