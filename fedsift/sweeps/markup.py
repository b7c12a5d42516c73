"""Tables as Markdown and LaTeX. In each, users' text stays text."""

import re
from collections.abc import Callable

from fedsift.sweeps.tables import ResultTable

_LATEX = {
    **{mark: f"\\{mark}" for mark in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}"},
    **{"±": r"$\pm$", "–": "--", "×": r"$\times$", "ρ": r"$\rho$", "τ": r"$\tau$"},
    **{"α": r"$\alpha$", "β": r"$\beta$", "γ": r"$\gamma$", "λ": r"$\lambda$", "μ": r"$\mu$"},
}


def as_markdown(table: ResultTable) -> str:
    def escape(text: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|&$~]", r"\\\g<0>", " ".join(text.split()))

    header, *rows = _cells(table, escape, "**{}**")
    rule = ["---", *["---:"] * (len(header) - 1)]
    lines = (f"| {' | '.join(row)} |\n" for row in [header, rule, *rows])
    return f"{escape(table.title)}\n\n{''.join(lines)}"


def as_latex(table: ResultTable) -> str:
    """The document needs the package booktabs."""

    def escape(text: str) -> str:
        plain = " ".join(text.split()).translate(str.maketrans(_LATEX))
        return re.sub(r"^-(?=\d)", "$-$", plain)

    header, *rows = (" & ".join(row) + r" \\" for row in _cells(table, escape, r"\textbf{{{}}}"))
    lines = [
        r"\begin{table}\centering\footnotesize\setlength{\tabcolsep}{3pt}",
        rf"\caption{{{escape(table.title)}}}",
        rf"\begin{{tabular}}{{l{'r' * (len(table.header) - 1)}}}",
        *(r"\toprule", header, r"\midrule", *rows, r"\bottomrule"),
        *(r"\end{tabular}", r"\end{table}"),
    ]
    return "\n".join(lines) + "\n"


def _cells(table: ResultTable, escape: Callable[[str], str], bold: str) -> list[list[str]]:
    """Return the header, and then the rows. ``bold`` is a format string."""
    return [
        [(bold if (down, at) in table.best else "{}").format(escape(t)) for at, t in enumerate(row)]
        for down, row in enumerate([table.header, *table.rows], -1)
    ]
