"""A sweep's results.csv, tables, figures and report. Start at `write`.

1. `results` reads the finished runs, and `presentation` what the sweep file wants shown of them.
2. `selection` arranges the cells as the methods and conditions of one table or figure.
3. `tables` and `figures` make those, with the `statistics` over the seeds. `wording` names things,
   and `experiment` describes the runs in the captions.
4. `latex`, `markdown` and `report` write them out, and `text` escapes the user's text for each.
   `record` remembers which files were written.

`tensorboard` logs the runs' curves.
"""
