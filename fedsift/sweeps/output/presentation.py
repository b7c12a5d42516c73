"""The parts ``names``, ``tables`` and ``figures`` of a sweep file, and their checks."""

import re
import warnings
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
)

from fedsift.core.errors import InputError, nearest
from fedsift.sweeps.cells import SweepLayout
from fedsift.sweeps.metrics import describe, dotted_items
from fedsift.sweeps.output.selection import Selection, condition_keys
from fedsift.sweeps.output.text import mark_maths

ROUND_AXES = ("round", "bytes", "seconds")  # the values of a figure's x that follow the rounds

_FILE_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}")


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _distinct(values: list[Any]) -> list[Any]:
    if any(value in values[:position] for position, value in enumerate(values)):
        raise ValueError("Each value may be listed only once")
    return values


def _with_dotted_keys(table: Any) -> Any:
    """Flatten nested tables, as TOML makes them of a dotted key without quotes."""
    if not isinstance(table, dict):
        return table
    return dict(dotted_items(table))


def _number_as_text(value: Any) -> Any:
    return str(value) if type(value) in (int, float) else value


_Text = Annotated[str, AfterValidator(mark_maths)]
_PublishedValue = Annotated[_Text, BeforeValidator(_number_as_text)]
_OneOrMore = (Field(min_length=1), BeforeValidator(_as_list), AfterValidator(_distinct))
_Names = Annotated[list[str], *_OneOrMore]
_Values = Annotated[list[Any], *_OneOrMore]


class _Part(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Published(_Part):
    """Numbers from a paper, to be shown beside the measured ones.

    Attributes:
        source: Where they were published.
        rows: By name, further rows. Each has a value for each measured column.
        columns: By name, further columns. Each has a value for some of the methods.
    """

    source: Annotated[_Text, Field(min_length=1)]
    rows: dict[_Text, Annotated[list[_PublishedValue], BeforeValidator(_as_list)]] = {}
    columns: dict[_Text, dict[str, _PublishedValue]] = {}


class _View(_Part):
    """What a table and a figure both choose. Whatever is left empty means all, or the default."""

    metrics: _Names = []
    methods: _Names = []
    conditions: Annotated[dict[str, _Values], BeforeValidator(_with_dotted_keys)] = {}
    caption: _Text = ""


class TableSpec(_View):
    """A ``[tables.NAME]``. docs/tables.md describes its keys."""

    statistic: Literal["mean", "interval", "difference", "test"] = "mean"
    digits: Annotated[int, Field(ge=0, le=12, strict=True)] | None = None
    group: Literal["conditions", "metrics"] = "conditions"
    transpose: bool = False
    published: Published | None = None

    @property
    def is_paired(self) -> bool:
        """Whether the table shows each method's difference from the baseline."""
        return self.statistic in ("difference", "test")

    def select(self, layout: SweepLayout) -> Selection:
        """Return the table's methods and conditions."""
        return Selection(layout, self.methods, self.conditions)


class FigureSpec(_View):
    """A ``[figures.NAME]``. docs/tables.md describes its keys."""

    x: str = "round"
    log: Annotated[list[Literal["x", "y"]], BeforeValidator(_as_list)] = []

    @property
    def x_key(self) -> str | None:
        """The key of the grid that is on the x axis, if one is."""
        return None if self.x in (*ROUND_AXES, "method") else self.x

    def select(self, layout: SweepLayout) -> Selection:
        """Return the figure's methods and conditions. A key on the x axis is a condition's."""
        conditions = dict(self.conditions)
        if self.x_key:
            conditions.setdefault(self.x_key, [])
        return Selection(layout, self.methods, conditions)


class Presentation(_Part):
    """How a sweep's results are shown. Its texts have their maths marked, as `text` describes."""

    names: Annotated[dict[str, _Text], BeforeValidator(_with_dotted_keys)] = {}
    tables: dict[str, TableSpec] = {}
    figures: dict[str, FigureSpec] = {}

    def views(self) -> Iterator[tuple[str, TableSpec | FigureSpec]]:
        """Yield each table and figure with its place in the file, such as ``tables.noise``."""
        yield from ((f"tables.{name}", spec) for name, spec in self.tables.items())
        yield from ((f"figures.{name}", spec) for name, spec in self.figures.items())


def read_presentation(layout: SweepLayout) -> Presentation:
    """Return a sweep's presentation.

    Raises:
        InputError: It has an unknown key, or a value of the wrong kind.
    """
    try:
        return Presentation.model_validate(layout.presentation)
    except ValidationError as error:
        raise InputError(_invalid_message(error)) from None


def check_presentation(layout: SweepLayout, has_overrides: bool = False) -> None:
    """Refuse tables and figures that cannot be made of the sweep's cells.

    Args:
        layout: The cells, and their presentation.
        has_overrides: Whether settings were given beside the sweep file. They can take methods and
            conditions out of the sweep, so a table or figure that needs those only gets a warning.
    """
    presentation = read_presentation(layout)
    file_names = set()
    for where, spec in presentation.views():
        if not _FILE_NAME.fullmatch(where.partition(".")[2]):
            raise InputError(
                f"{where}: a name may have only letters, digits, '-', '_' and '.'. It must start "
                "with a letter or a digit, and have at most 100 characters."
            )
        if where.lower() in file_names:
            raise InputError(f"{where}: another name differs from this one only in case.")
        file_names.add(where.lower())
        _refuse_audit_among_methods(where, spec.metrics)

    for where, reason in misfits(presentation, layout).items():
        if not has_overrides:
            raise InputError(f"{where}: {reason}")
        warnings.warn(f"{where} is left out: {reason}", stacklevel=2)


def misfits(presentation: Presentation, layout: SweepLayout) -> dict[str, str]:
    """Return the reason why a table or figure cannot be made, by its place in the sweep file."""
    reasons = {}
    for where, spec in presentation.views():
        try:
            if isinstance(spec, TableSpec):
                _check_table(spec, layout)
            else:
                _check_figure(spec, layout)
        except InputError as error:
            reasons[where] = str(error)
    return reasons


def named_metrics(layout: SweepLayout) -> list[str]:
    """Return the sweep's ``metric``, and those that its tables and figures name."""
    names = [layout.metric]
    for _, spec in read_presentation(layout).views():
        names += spec.metrics
    return list(dict.fromkeys(names))


def _refuse_audit_among_methods(where: str, metrics: list[str]) -> None:
    of_audit = [name for name in metrics if describe(name).of_audit]
    if of_audit and of_audit != metrics:
        raise InputError(
            f"{where}: {of_audit[0]} scores fedsift's audit, not the method, so it cannot stand "
            "beside a method's metrics. A method's own are labels.wrong_in_training, "
            "labels.relabel_precision, labels.relabel_recall and suspicion.row_auroc."
        )


def _check_table(spec: TableSpec, layout: SweepLayout) -> None:
    selection = spec.select(layout)
    if spec.is_paired and selection.methods == [selection.baseline]:
        raise InputError(f"statistic = {spec.statistic!r} needs a method other than the baseline.")
    if not spec.published:
        return
    column_count = len(selection.conditions) * max(len(spec.metrics), 1)
    if spec.statistic == "test":
        column_count *= 2  # the difference, and its p value
    for name, figures in spec.published.rows.items():
        if len(figures) != column_count:
            raise InputError(
                f"the published row {name!r} has {len(figures)} figures for {column_count} "
                'columns. Write "" for one that the paper lacks.'
            )
    method_names = [method.name for method in selection.methods]
    for figures_by_method in spec.published.columns.values():
        for name in figures_by_method:
            if name not in method_names:
                hint = nearest(name, method_names)
                raise InputError(f"a published column names {name!r}, which is no row. {hint}")


def _check_figure(spec: FigureSpec, layout: SweepLayout) -> None:
    keys = condition_keys(layout)
    if spec.x_key and spec.x_key not in keys:
        hint = nearest(spec.x, [*ROUND_AXES, "method", *keys])
        raise InputError(f"x cannot be {spec.x!r}. {hint}")
    spec.select(layout)  # which refuses an unknown method or condition


def _invalid_message(error: ValidationError) -> str:
    detail = error.errors()[0]
    place = [str(part) for part in detail["loc"] if isinstance(part, str)]
    where = ".".join(place)
    if detail["type"] == "extra_forbidden":
        part: type[_Part] = FigureSpec if place[0] == "figures" else TableSpec
        if place[2:-1] == ["published"]:
            part = Published
        return f"{where} is not a key. {nearest(place[-1], part.model_fields)}"
    if detail["type"] == "missing":
        return f"{where} is missing."
    if detail["type"] == "model_type":
        return f"{where} must be a table of keys, as in [{place[0]}.NAME]."
    reason = detail["msg"].removeprefix("Value error, ")
    return f"{where}: {reason}, not {detail['input']!r:.200}."
