"""Read a site's data as a run would, without the server, and say what it holds.

A site knows only the settings that it requires. The server adds others, such as the encoding or the
marks for no label, and the classes and the columns are agreed among all sites. So a refusal by the
pipeline is a *problem* only if neither could lift it. Any other is a *doubt*.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from fedsift.config.graph_file import npz_table_settings
from fedsift.config.parse import parse_general
from fedsift.config.schema import DataSettings
from fedsift.config.sources import gather
from fedsift.core.errors import InputError, counted, some
from fedsift.core.evidence import NO_LABEL, Evidence, single_labels
from fedsift.core.notes import collect_notes, notes_so_far
from fedsift.data import pipeline
from fedsift.data.dataset import LabelledRows, TableSource
from fedsift.data.labels.classes import count_labels, find_classes
from fedsift.data.labels.coding import label_key, read_evidence
from fedsift.data.layout import spelled_like
from fedsift.data.paths import array_files, expand_paths
from fedsift.data.roles import assign_roles
from fedsift.data.tables import Table, refuse_line_breaks
from fedsift.deploy.inspection.check_report import CheckReport

# The keys that can make a file readable. A reader names the one that would help, in its error or in
# its note on a guess.
_READING_KEYS = re.compile(r"data\.(?:encoding|sheet|graph|missing|candidates|label-kind|label)\b")
# The settings that name the server's own files, or the results of other runs.
_IGNORED_KEYS = ("data.path", "data.test", "data.edges", "data.node", "data.decisions")
_MAX_NAMES = 20


def check_data(data: Path, settings: Mapping[str, Any]) -> CheckReport:
    """Read a site's data, and report on it. Nothing is written or sent.

    Args:
        data: The site's file, or its folder of files.
        settings: The run's settings as far as they are known, under dotted keys.
    """
    known = {
        key: value
        for key, value in gather(settings).items()
        if key.startswith("data.") and key not in _IGNORED_KEYS
    }
    first_report = None
    for path in _readings(data):
        report = _check_reading(path, known)
        if not report.problems:
            return report
        first_report = first_report or report
    assert first_report
    return first_report


def _readings(data: Path) -> list[Path]:
    """Return what a run may read, likeliest first. Only the server knows the kind of data."""
    if not data.is_dir():
        return [data]
    matrices = array_files(data, ".mat")[:1]
    graphs = [file for file in array_files(data, ".npz")[:1] if not npz_table_settings(str(file))]
    arrays = matrices + graphs
    with suppress(InputError):  # Reading the folder reports it.
        if all(file in (data, *graphs) for file in expand_paths([str(data)], "data.path")):
            return [*arrays, data]
    return [data, *arrays]


def _check_reading(path: Path, known: dict[str, Any]) -> CheckReport:
    report = CheckReport()
    with collect_notes() as notes:
        try:
            config = parse_general(known | {"data.path": str(path)})
            source = pipeline.read(config, None)
            if isinstance(source, LabelledRows):
                _describe_arrays(source, path, report)
            elif all(part.is_folder for part in source.parts):
                _check_images(source, config.data, report)
            else:
                _check_table(source, config.data, report)
        except InputError as error:
            _report_refusal(error, known, report)
    report.facts += [f"Note: {note}" for note in notes]
    return report


def _report_refusal(error: InputError, known: Mapping[str, Any], report: CheckReport) -> None:
    """Add a refusal as a problem, unless a setting that the site does not know may lift it."""
    mentioned = _READING_KEYS.findall(" ".join([str(error), *notes_so_far()]))
    unknown_keys = sorted(set(mentioned) - set(known))
    if unknown_keys:
        report.doubts.append(
            f"{error} A run refuses this, unless the server's {' or '.join(unknown_keys)} suits "
            "the file. Ask its operator."
        )
    else:
        report.problems.append(str(error))


def _check_table(table: Table, data: DataSettings, report: CheckReport) -> None:
    """Add a table's size and labels to the report. Raise `InputError` if a run would."""
    files = some(part.name for part in table.parts)
    size = f"{counted(len(table), 'row')} and {counted(len(table.columns), 'column')}"
    report.facts.append(f"Read {size} from {files}.")
    if not data.label or not (table.has_header or data.label.isdecimal()):
        report.doubts.append(_unknown_label_column(data))
        return
    table = _with_required_columns(table, data)
    with _as_doubt(report):
        source = _with_roles(table, data)
        report.facts.append(f"The labels are in the column {source.roles['data.label']!r}.")
        _check_labels(source, data, report)


def _check_images(table: Table, data: DataSettings, report: CheckReport) -> None:
    """Do the same for folders of images, whose names are the labels."""
    source = _with_roles(table, data)
    report.facts.append(f"Read {counted(len(source.table), 'image')} from {table.source}.")
    with _as_doubt(report):
        _check_labels(source, data, report)


@contextmanager
def _as_doubt(report: CheckReport) -> Iterator[None]:
    """Turn a refusal of the labels into a doubt. A run judges those of all sites together."""
    try:
        yield
    except InputError as error:
        report.doubts.append(
            f"{error} A run may refuse this, depending on its settings and on the other sites."
        )


def _with_roles(table: Table, data: DataSettings) -> TableSource:
    """Assign the roles. A column that is to be dropped or kept may be only at other sites."""
    present = {"drop": _present(table, data.drop), "keep": _present(table, data.keep)}
    return assign_roles(table, data.model_copy(update=present))


def _check_labels(source: TableSource, data: DataSettings, report: CheckReport) -> None:
    column = source.roles["data.label"]
    counts = count_labels(source.labels, column)
    if len(set(map(label_key, counts))) < 2:
        report.doubts.append(_too_few_classes(counts))
        return
    classes = find_classes(counts, source.marks, column, data)
    _describe_labels(read_evidence(source.labels, classes), classes, report)


def _unknown_label_column(data: DataSettings) -> str:
    if not data.label:
        return "The labels were not checked, as the server's data.label will name their column."
    return (
        f"The labels were not checked, as no header names the column {data.label!r}. A run needs "
        "the columns in the order of the other sites'. It is safer to add a header."
    )


def _with_required_columns(table: Table, data: DataSettings) -> Table:
    """Spell the columns that settings name as a run would. Raise `InputError` if one is lacking."""
    names = [name for name in data.named_columns() if not name.isdecimal()]
    if table.has_header:
        table = table.laid_out(spelled_like(table.header, names))
    assert data.label
    # A number counts the columns of all sites, of which a table with a header may lack some.
    if not (data.label.isdecimal() and table.has_header):
        refuse_line_breaks(table, table.column(data.label, "data.label"))
    return table


def _present(table: Table, names: Iterable[str]) -> tuple[str, ...]:
    present = []
    for name in names:
        with suppress(InputError):
            present.append(table.column(name, "data"))
    return tuple(present)


def _too_few_classes(counts: Counter[str]) -> str:
    if not counts:
        return "No row has a label. The site can take part, if other sites have labels."
    ((name, _),) = counts.most_common(1)
    return f"Every label is {name!r}. The site can take part, if other sites have other classes."


def _describe_arrays(rows: LabelledRows, path: Path, report: CheckReport) -> None:
    noun = "row" if rows.graph is None else "node"
    report.facts.append(f"Read {counted(len(rows.evidence), noun)} from {path.name}.")
    _describe_labels(rows.evidence, rows.classes, report)


def _describe_labels(evidence: Evidence, classes: list[str], report: CheckReport) -> None:
    """Add the number of rows in each class, and of those with no label or with several."""
    counts = Counter(single_labels(evidence).tolist())
    sizes = [f"{name!r} ({counts[number]:,})" for number, name in enumerate(classes)]
    report.facts.append(f"{len(classes):,} classes, with their rows: {some(sizes, _MAX_NAMES)}.")
    unlabelled = int(evidence.all(1).sum())
    with_several = counts[NO_LABEL] - unlabelled
    if unlabelled:
        report.facts.append(f"Without a label: {counted(unlabelled, 'row')}.")
    if with_several:
        report.facts.append(f"With several labels: {counted(with_several, 'row')}.")
