"""Settings: one typed schema for TOML, the command line, Python and Flower's run config."""
