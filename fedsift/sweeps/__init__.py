"""Many runs from one file, with their tables, figures and report. Start at `runner`.

`plan` expands the file into `cells`, one for each run. `runner` hands the missing ones to
`workers`, which call `tasks`. `results` reads the finished runs, and `outputs` writes the `tables`
and `figures`. PyTorch is imported only where a cell is checked or run.
"""
