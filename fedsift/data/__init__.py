"""From a user's files and objects to the rows that each site trains on.

Start at `pipeline`, which has the steps in order: read, label, split, agree, encode. `dataset` has
the values that they hand on, and `array_types` names their arrays. A table takes this way::

    Table -> TableSource -> LabelledRows -> Dataset -> a SiteData for each site

A file of arrays joins it at `LabelledRows`. The steps are called from outside this package:
`fedsift.client.dataset` runs them at a site, and `fedsift.server.agreement` leads the step "agree".
The other modules here serve one step each:

- read: `paths` finds the files, `formats` lists their formats, and `readers` reads them into
  `tables` or `named_arrays`. `cells` says what a cell's text means. `images` decodes pixels,
  `graph` joins edges, and `built_in` has the data sets that go by a name.
- label: `roles` finds the label's column, and `labels` reads its cells. `identity` tells the rows
  apart, so that `decisions` can apply a reviewer's corrections.
- split: `splits`.
- agree and encode: `layout` matches the columns' names, and `columns` turns them into features.

`site_data` is the result. Its `sheet` keeps the user's cells, with their `column_types`, for the
reports and the corrected copy. `digests` hashes it, so that a change to the data is noticed.
"""
