"""How sites agree on their columns' kinds and scales, by exchanging summaries and never rows.

Start at `agreement`, the server's side. It sends the questions of `summaries`, each site answers
them with `survey`, and the outcome is one of the `encoders`. `leakage` finds the columns to leave
out, and `comparison` warns of a site whose columns differ from the others'. The remaining modules
each read one kind of column.
"""
