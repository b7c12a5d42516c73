"""The steps from what was read to a dataset with its splits. Start at `from_tables`."""
