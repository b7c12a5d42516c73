"""Work with a finished run's audit: review its suspect labels, and check new rows.

Start with `review`, which takes decisions, learns from them, and keeps every file in step.
`site_state` is one site's state, from which all figures and files are made, and `site_review` keeps
it in step with the site's folder. `corrected_table` applies the decisions to the user's rows, which
`joined_rows` has from all sites, and `download` packs them as files. `check` audits new rows.

The review page is in page/, and its scripts start at page/scripts/main.js. `server` serves it, and
`endpoints` answers its requests: `selection` and `search` choose rows, `views` prepares single ones
from their `row_content`, and `reasons` finds the evidence for a row.

A row is referred to in four ways:

- Its *place* is its index among its site's rows, from 0. Only in `Lesson.places` and
  `Verdicts.places` does that word mean a place in the review queue.
- Its *key* is its index among the rows of all sites under review, as in `Rows`.
- Its *number* is its position in its source file, the column ``row`` of audit.csv.
- Its *id* is the user's own identifier, or else a fingerprint of its cells.
"""
