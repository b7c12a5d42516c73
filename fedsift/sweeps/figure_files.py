"""Matplotlib's figures as files, the same each time."""

import io

from matplotlib import rc_context
from matplotlib.figure import Figure


def as_svg(figure: Figure) -> str:
    file = io.StringIO()
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "fedsift"}):
        omitted = dict.fromkeys(["Creator", "Date", "Format", "Type"])
        figure.savefig(file, format="svg", metadata=omitted)
    return file.getvalue()


def as_pdf(figure: Figure) -> bytes:
    file = io.BytesIO()
    with rc_context({"pdf.fonttype": 42}):  # publishers refuse the default, Type 3
        figure.savefig(file, format="pdf", metadata={"CreationDate": None})
    return file.getvalue()
