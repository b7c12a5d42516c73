"""Many runs from one file, with their tables, figures and report. Start at `runner`.

1. `plan` reads the file, and `design` expands it into `cells`, one for each run. `cell_ids` names
   their folders, with the `code_digests` of any `user_methods`. `metric_check` refuses a name that
   is none of the `metrics`.
2. `tuning` has the rules by which trials choose a method's settings.
3. `shards` picks this command's part of the cells, and `running` runs those that the `folder`
   lacks.
4. `output` reads the finished runs, and writes the tables, the figures and the report.

PyTorch is imported only where a cell is checked or run.
"""
