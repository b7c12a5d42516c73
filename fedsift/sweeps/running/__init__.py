"""Run a sweep's missing cells.

`schedule` queues them. `engine` chooses between `workers` and `ray_workers`, which call one of the
`tasks` on each. `display` reports on the terminal.
"""
