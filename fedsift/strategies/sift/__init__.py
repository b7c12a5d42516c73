"""sift: judge every label first, and then train on the given labels through the noise matrices.

`strategy` has the steps from top to bottom. `labels`, `linear` and `network` have their tasks.
"""
