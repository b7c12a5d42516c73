"""From label cells to classes and evidence, in three steps.

1. `label_cells` reads each cell as a label: the names that it lists, with bars between them.
   `label_lists` unpacks lists and records for it, and `label_marks` says what means no label.
2. `classes` finds the classes among the labels of all sites. `quantities` tells it when numbers
   are a count or a measurement instead.
3. `coding` turns labels into evidence and class numbers, and back.
"""
