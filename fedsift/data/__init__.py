"""From a user's files and objects to the rows that each site trains on.

Start at `pipeline`, which has the steps in order: read, label, split, agree, encode. `dataset` has
the values that they hand on. The rest serves one step or another:

- read: `formats` lists the file formats, `readers` reads them, `images` decodes pixels, and
  `built_in` has the data sets that go by a name.
- label: `roles` finds the label's column, `labels` reads its cells, and `decisions` applies a
  reviewer's corrections.
- split: `splits`.
- agree and encode: `columns`.
"""
