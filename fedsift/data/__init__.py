"""From a user's files and objects to the rows that each site trains on.

`readers` turns files and Python objects into tables and arrays. `labels` reads their label cells,
and `columns` agrees on an encoding of the other cells. `pipeline` puts those steps in order, so
start there. `decisions` applies a reviewer's corrections, `images` decodes pixels, and `built_in`
has the data sets that go by a name. The modules beside these folders are the types that they share.
"""
