"""One reader for each file format, and for Python's own objects.

Start at `any_table`, which picks a reader from `fedsift.data.formats` and joins several files.
"""
