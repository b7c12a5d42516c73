"""Work with a finished run's audit: review its suspect labels, and check new rows.

Start with `review`, which joins the queues of one or more sites and learns from their decisions.
`site_review` keeps one site's files. `server` serves the page in page/, `views` prepares what it
shows, and `reasons` finds the evidence that it gives for a row. `corrected_table` applies the
decisions to the user's rows, and `check` audits new rows without training.

A row's *place* is its index among its site's rows, from 0. It is not its number in the source.
"""
