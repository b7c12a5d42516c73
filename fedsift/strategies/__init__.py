"""One file for each strategy: its state, its site tasks and its round."""
