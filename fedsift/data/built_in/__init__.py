"""The data sets that `data.name` names. Start at `catalogue`."""
