"""The files that a run leaves behind. Each is written atomically and carries a format."""
