"""Read the user's files and Python objects.

Start at `any_table`, which picks a reader from `fedsift.data.formats` and joins several files.
`base` says what the reader of a table takes and returns.

- Tables: `text_file` (through `delimited` or `json_lines`), `parquet_file`, `workbook`,
  `stats_file` and `array_table`. `sheet_layout` finds the header in a grid of text.
- Labelled arrays and graphs: `mat_file`, `npz_file` and `edge_list`. `array_labels` serves the
  first two.
- Python's objects: `python_objects` takes them out of the settings, and `frames` makes data frames
  of them, with `datasets` for a PyTorch Dataset.
"""
