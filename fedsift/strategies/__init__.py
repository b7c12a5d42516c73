"""A file or a package for each strategy: its state, its site tasks and its round."""
