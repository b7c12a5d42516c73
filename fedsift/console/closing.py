"""The summary with which a run ends: its figures, the report's four answers, and its files."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.text import Text

from fedsift.core.errors import counted, some
from fedsift.reports.answers.answer import Answer
from fedsift.reports.answers.findings import SiteFinding, site_findings
from fedsift.reports.commands import Commands
from fedsift.reports.summary import four_answers, headline
from fedsift.reports.wording.noise import share_words
from fedsift.store.handover_file import read_handover

SITES_SHOWN = 5

_MAX_WIDTH = 80
_GAP = "  "
_MIN_NAME_WIDTH = 8
_TABLE_HEADER = ["site", "wrong labels", "rows", "need a look", "corrected"]


def print_summary(console: Console, result: dict[str, Any], folder: Path) -> None:
    """Print the summary of the run in a folder, within 80 columns.

    Only a command or a path may be longer, as it must stay on one line to be pasted.
    """
    commands = Commands.for_folder(folder)
    findings = site_findings(result)
    problem, *other_answers = four_answers(result, findings, commands)

    console.print()
    figures = headline(result)
    name_width = max(len(name) for name, _ in figures)
    for name, value in figures:
        _print_wrapped(console, value, f"{name:{name_width}}{_GAP}")
    _print_answer(console, problem)
    for line in _site_table(findings, _width(console)):
        console.print(line, soft_wrap=True)
    for answer in other_answers:
        _print_answer(console, answer)

    if "folder" not in result["sites"][0]:
        _print_handover(console, result, folder)

    console.print()
    if commands.where:  # in a container, whose paths are not the reader's
        console.print(f"The run's folder is the server's runs/{folder.name}. Run commands there.")
        folder = Path()
    for name, path in _files(result, folder, commands).items():
        console.print(f"{name:8}{path}", soft_wrap=True)


def _files(result: dict[str, Any], folder: Path, commands: Commands) -> dict[str, Path | str]:
    files: dict[str, Path | str] = {}
    for name, file in (("Audits", "audit.csv"), ("Pages", "audit.html")):
        if "folder" in result["sites"][0]:
            files[name] = folder / "sites" / "*" / file
        else:
            files[name] = f"{commands.at_site().path}/{file}, in each site's folder"
    return files | {"Model": folder / "model.safetensors", "Report": folder / "report.html"}


def _print_handover(console: Console, result: dict[str, Any], folder: Path) -> None:
    """Say where a deployment's sites have the model, and which of them lack it."""
    with_model = read_handover(folder)
    lacking = [site["name"] for site in result["sites"] if site["name"] not in with_model]
    console.print()
    if lacking:
        advice = "To send it, resume this run while they are connected."
        _print_wrapped(console, f"These sites have not got the model: {some(lacking)}. {advice}")
    if with_model:
        sites = "Every other site" if lacking else "Every site"
        _print_wrapped(console, f"{sites} has the model, and can use it in its own folder:")
        command = Commands.for_folder(folder).at_site().predict()
        console.print(f"   {command}", style="cyan", soft_wrap=True)


def _print_answer(console: Console, answer: Answer) -> None:
    console.print("", answer.question, sep="\n", style="bold")
    for paragraph in filter(None, (answer.headline, answer.text)):
        _print_wrapped(console, paragraph)
    for number, step in enumerate(answer.steps, 1):
        _print_wrapped(console, step.text, f"{number}. ")
        if step.command:
            console.print(f"   {step.command}", style="cyan", soft_wrap=True)


def _print_wrapped(console: Console, text: str, prefix: str = "") -> None:
    """Print a paragraph after a prefix, and indent its further lines as far."""
    for line in Text(text).wrap(console, max(_width(console) - len(prefix), 1)):
        console.print(f"{prefix}{line.plain}".rstrip(), soft_wrap=True)
        prefix = " " * len(prefix)


def _width(console: Console) -> int:
    return min(console.width, _MAX_WIDTH)


def _site_table(findings: Sequence[SiteFinding], width: int) -> list[str]:
    """Return the lines of a table of the first sites, for a terminal of this width.

    Long names are cut. If that is not enough, columns of counts are left out, from the right.
    """
    shown = [each for each in findings if "review" in each.site][:SITES_SHOWN]
    if not shown:
        return []
    rows = [_TABLE_HEADER, *map(_site_cells, shown)]
    column_widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    name_width, share_width, *count_widths = column_widths

    def room_for_names() -> int:
        column_count = 2 + len(count_widths)
        return width - share_width - sum(count_widths) - len(_GAP) * column_count

    min_name_width = min(name_width, _MIN_NAME_WIDTH)
    while count_widths and room_for_names() < min_name_width:
        count_widths.pop()
    name_width = min(name_width, max(room_for_names(), min_name_width))

    lines = [""]
    for name, share, *counts in rows:
        if cell_len(name) > name_width:
            name = f"{set_cell_size(name, name_width - 1)}…"
        cells = [set_cell_size(name, name_width), share.ljust(share_width)]
        cells += map(str.rjust, counts, count_widths)
        lines.append(_GAP + _GAP.join(cells))
    if len(findings) > len(shown):
        lines.append(f"{_GAP}The report has {counted(len(findings) - len(shown), 'more site')}.")
    return lines


def _site_cells(finding: SiteFinding) -> list[str]:
    """Return a site's cells under `_TABLE_HEADER`."""
    name = " ".join(finding.name.split())
    share = share_words(finding.noise) if finding.has_figures else ""
    counts = [f"{finding.site[key]:,}" for key in ("rows", "review", "relabel")]
    return [name, share, *counts]
