"""Copy the tables in benchmarks/results into docs/benchmarks.md.

The page marks a table with the lines <!-- table: NAME --> and <!-- end -->. Each row of
results/NAME.json replaces the row of the same title there, or is added, and a caption says how it
was measured. Rows that have no record stay as they are. So does a note below the table, until all
rows have a record.
"""

import json
import re
from collections import defaultdict

from benchmarks.harness import RESULTS, ROOT, argument_parser, markdown_row

PAGE = ROOT / "docs/benchmarks.md"
_MARKED_TABLE = re.compile(r"<!-- table: (?P<name>\S+) -->\n(?P<body>.*?)<!-- end -->", re.DOTALL)
_NOTE = re.compile(r"^<sub>(?!Measured by `).*$", re.MULTILINE)  # any but a caption


def updated_page(page: str, records: dict[str, dict]) -> str:
    """Return the page with these records, by table name, in its marked tables."""

    def updated_block(block: re.Match) -> str:
        name = block["name"]
        if name not in records:
            return block[0]
        body = _updated_table(block["body"], records[name])
        return f"<!-- table: {name} -->\n\n{body}\n\n<!-- end -->"

    return _MARKED_TABLE.sub(updated_block, page)


def _updated_table(body: str, record: dict) -> str:
    """Return a table and its caption. If the columns have changed, no old row is kept."""
    lines = [line for line in body.splitlines() if line.startswith("|")]
    old_table = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]
    old_rows = []
    if old_table and old_table[0] == record["columns"]:
        old_rows = old_table[2:]

    rows = [*old_rows, *(row["cells"] for row in record["rows"])]
    by_title = {_title(cells, record): cells for cells in rows}
    lines = [markdown_row(record["columns"], header=True), *map(markdown_row, by_title.values())]
    paragraphs = ["\n".join(lines), _caption(record, len(by_title))]
    if len(by_title) > len(record["rows"]):
        paragraphs += _NOTE.findall(body)
    return "\n\n".join(paragraphs)


def _title(cells: list[str], record: dict) -> str:
    return ", ".join(cells[: record["title_columns"]])


def _caption(record: dict, row_count: int) -> str:
    """Say how the rows were measured. They are named, unless one command measured them all."""
    titles_by_origin = defaultdict(list)
    for row in record["rows"]:
        origin = f"`{row['command']}`, at commit {row['commit']}, on {row['processor']}"
        titles_by_origin[origin].append(_title(row["cells"], record))

    sentences = []
    for origin, titles in titles_by_origin.items():
        if len(titles) == row_count:
            sentences.append(f"Measured by {origin}.")
        else:
            sentences.append(f"Measured by {origin}: {'; '.join(titles)}.")
    return f"<sub>{' '.join(sentences)}</sub>"


def main() -> None:
    """Rewrite the page, and say which of its tables have no record."""
    argument_parser(__doc__).parse_args()
    page = PAGE.read_text("utf-8")
    records = {path.stem: json.loads(path.read_text("utf-8")) for path in RESULTS.glob("*.json")}
    marked = {block["name"] for block in _MARKED_TABLE.finditer(page)}
    unmarked = records.keys() - marked
    if unmarked:
        raise SystemExit(f"The page marks no table for: {', '.join(sorted(unmarked))}.")
    PAGE.write_text(updated_page(page, records), "utf-8")
    print(f"{len(records)} of {len(marked)} tables have a record.")
    if len(records) < len(marked):
        print(f"Without one: {', '.join(sorted(marked - records.keys()))}.")
