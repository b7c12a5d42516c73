"""The types that a federated method is written against. They import nothing else of fedsift.

A run has one server and several *sites*, each with rows that never leave it. Read in this order:

1. `evidence`: one type for given labels, candidate sets and missing labels.
2. `site`: a site's rows, labels and state, as the code that runs there sees them.
3. `task`: a typed function that runs at a site. `result_fields` declares what it sends back.
4. `federation`: how the server runs a task at the sites, and sums or gathers the results.
5. `strategy`: a method's server side, which calls tasks round by round.
6. `trainer`: a method's site side, which supplies the loss for local training.

The other modules support those:

- Data: `arrays`, `tensors`, `lazy_rows`, `decisions` and `stats`. `codec` serialises them.
  `reuse` keeps what has been read for the next run of a sweep.
- Reproducible results: `seeds`, `exact_sum` and `wide_sum`.
- Telling the user: `errors`, `notes` and `metrics`.
- Simulated label noise: `clean_rows` is what a noise function is given.
- The environment: `process`, `optional` and `downloads`.

This file imports none of them, because some must load without PyTorch for a quick start.
"""
