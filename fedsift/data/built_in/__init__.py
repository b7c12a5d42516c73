"""The data sets that ``data.name`` names.

Start at `catalogue`, which lists them, and finds or downloads their files. `array_sets` reads those
that are stored as arrays, and `published` lists those that are stored as image files.
"""
