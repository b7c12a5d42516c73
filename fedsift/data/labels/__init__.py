"""From label cells to classes and evidence. Start at `label_cells`, which reads one cell."""
