"""Format tables as Markdown and LaTeX. Names are escaped, so that they stay text."""

import re
from collections.abc import Callable

from fedsift.sweeps.tables import ResultTable

_LATEX_ESCAPES = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "*": "{*}",
    "±": r"$\pm$",
    "–": "--",
    "×": r"$\times$",
    "ρ": r"$\rho$",
    "τ": r"$\tau$",
    "α": r"$\alpha$",
    "β": r"$\beta$",
    "γ": r"$\gamma$",
    "λ": r"$\lambda$",
    "μ": r"$\mu$",
}


def as_markdown(table: ResultTable) -> str:
    """Return a table as Markdown, below its title."""
    header, *rows = _escaped_rows(table, _escape_markdown, bold="**{}**")
    alignments = ["---"] + ["---:"] * (len(header) - 1)
    lines = [f"| {' | '.join(row)} |\n" for row in [header, alignments, *rows]]
    return f"{_escape_markdown(table.title)}\n\n{''.join(lines)}"


def as_latex(table: ResultTable) -> str:
    """Return a table as LaTeX, for a document that loads the package booktabs."""
    cells = _escaped_rows(table, _escape_latex, bold=r"\textbf{{{}}}")
    header, *rows = [" & ".join(row) + r" \\" for row in cells]
    alignments = "l" + "r" * (len(table.header) - 1)
    lines = [
        r"\begin{table}\centering\footnotesize\setlength{\tabcolsep}{3pt}",
        rf"\caption{{{_escape_latex(table.title)}}}",
        rf"\begin{{tabular}}{{{alignments}}}",
        r"\toprule",
        header,
        r"\midrule",
        *rows,
        r"\bottomrule",
        r"\end{tabular}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def _escape_markdown(text: str) -> str:
    one_line = " ".join(text.split())
    return re.sub(r"[\\`*_\[\]<>|&$~]", r"\\\g<0>", one_line)


def _escape_latex(text: str) -> str:
    one_line = " ".join(text.split())
    escaped = one_line.translate(str.maketrans(_LATEX_ESCAPES))
    return re.sub(r"^-(?=\d)", "$-$", escaped)  # a minus sign, not a hyphen


def _escaped_rows(table: ResultTable, escape: Callable[[str], str], bold: str) -> list[list[str]]:
    """Return the header, and then the rows. ``bold`` is the format string of the best entries."""
    rows = [[escape(text) for text in row] for row in table.rows]
    for row, column in table.best:
        rows[row][column] = bold.format(rows[row][column])
    return [[escape(name) for name in table.header], *rows]
