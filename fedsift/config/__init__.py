"""Settings: one typed schema for TOML files, the command line, Python and Flower's run config.

Start at `parse.parse`, which turns a dict of dotted keys, such as ``{"sites.count": 4}``, into a
checked `schema.Config`. No module here imports PyTorch, so bad settings are refused quickly.

- `sources` gathers such a dict from files, ``KEY=VALUE`` words and mappings.
- `schema`, `strategies` and `trainers` declare every key. `converters` reads lists from text.
- `origins` gives the order in which defaults apply, and records where each value came from.
- `implied` has the defaults that follow from other settings, and `checks` refuses conflicts.
- `registry` finds strategies and trainers by name, and `pairs` says which go together.
- `user_code` is the only place that imports a user's classes and functions.
"""
