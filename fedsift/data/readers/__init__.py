"""One reader for each file format. Start at `any_table`, which picks the reader for a path."""
