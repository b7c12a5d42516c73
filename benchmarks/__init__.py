"""The measurements behind docs/benchmarks.md. `python -m benchmarks` lists them.

`__main__` names each benchmark's module. `harness` has what they share, above all `Table`, which
prints a table and records it under results/. `page` copies the recorded tables into the manual.
`cases` and `real_tables` load the data. The tests also use `attacks`, `deployed` and `flower`.
"""
