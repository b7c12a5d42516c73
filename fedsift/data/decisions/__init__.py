"""A reviewer's decisions, from an edited audit file to the rows. Start at `decision_reader`."""
