"""Compare some rows with the totals of all sites, and name the columns that stand apart.

This catches a site that writes a column in another unit, or marks missing cells as 0. The rows are
either a site's, which are ``inside`` the totals and are first taken out of them, or new rows.

Sites often differ by nature, so most findings are only worth a look. Two are faults: numbers in a
column of dates, which are lost, and a column whose cells name other units and also differ in size.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from fedsift.core.errors import some
from fedsift.core.notes import as_fault
from fedsift.data.cells import as_categories
from fedsift.data.columns.encoders import (
    AnyColumn,
    CategoryColumn,
    DateColumn,
    NumberColumn,
    Profile,
    TableEncoder,
)
from fedsift.data.columns.summaries import COMMON_ROWS
from fedsift.data.columns.survey import profile
from fedsift.data.columns.vectors import with_parts
from fedsift.data.tables import Table

Oddity = Literal[
    "empty", "zero", "undated", "numbers", "text", "larger", "smaller", "outliers", "unseen"
]

_FINDINGS: dict[Oddity, str] = {
    "empty": "{columns}: empty, unlike {others}.",
    "zero": "{columns}: 0 in nearly every row, unlike {others}. If 0 means missing, empty those.",
    "undated": as_fault("{columns}: numbers, but dates {others}, so they are read as missing."),
    "numbers": "{columns}: numbers, but text or dates {others}. If they mean the same, write them "
    "alike.",
    "text": "{columns}: text or dates, but numbers {others}. If they mean the same, write them "
    "alike.",
    "larger": "{columns}: far larger than {others}. Check the unit and the decimal mark.",
    "smaller": "{columns}: far smaller than {others}. Check the unit and the decimal mark.",
    "outliers": "{columns}: some numbers lie far beyond those {others}. If one such as -999 "
    "means missing, empty those cells.",
    "unseen": "{columns}: values that are not known {others}. Check their spelling, and "
    "whether a spreadsheet has turned them into dates or numbers.",
}
_MIN_DEVIATIONS = 3  # between two mean logarithms, for the numbers to differ in size
_MIN_FACTOR = 1.5  # between two geometric means, for the same
_UNKNOWN_SHARE = 0.2  # of a site's categories, which it may have to itself without a note
_OUTLIER_SCORE = 8  # the standard score beyond which a number is an outlier
_OUTLIER_MEAN_SQUARE = 25  # the mean squared score beyond which outliers are noted


@dataclass(frozen=True)
class Oddities:
    """The columns in which the site differs from the others, how, and the units in its cells."""

    clear: dict[str, Oddity]
    faint: dict[str, Oddity]  # as when half of the sites differ from the other half
    units: dict[str, Annotated[str, Field(max_length=8)]]


def compare(table: Table, encoder: TableEncoder, inside: bool) -> Oddities:
    """Return the columns in which a table differs from the other training rows.

    Args:
        table: A site's training rows, or new rows.
        encoder: Holds the totals of all sites.
        inside: Whether the table's rows are among those totals.
    """
    result = Oddities({}, {}, units_of(table, encoder, inside))
    columns = {column.name: column for column in encoder.columns}
    for name, totals in encoder.profiles.items():
        if name not in columns and not inside:
            continue
        oddities = _column_oddities(table, name, columns.get(name), totals, encoder, inside)
        clear = [oddity for oddity, is_clear in oddities if is_clear]
        if clear:
            result.clear[name] = clear[0]
        elif oddities:
            result.faint[name], _ = oddities[0]
    return result


def _column_oddities(
    table: Table,
    name: str,
    column: AnyColumn | None,
    totals: Profile,
    encoder: TableEncoder,
    inside: bool,
) -> list[tuple[Oddity, bool]]:
    """Return each oddity of one column, and whether it is clear. An unused ``column`` is None."""
    name_in_table = table.named(name, "A feature is missing")
    local = profile(table, name_in_table, coarse=inside)
    others = Profile._make(np.subtract(totals, local)) if inside else totals
    if (inside and local.rows < COMMON_ROWS) or others.rows < COMMON_ROWS:
        return []

    oddities = list(_profile_oddities(local, others, totals, inside))
    if isinstance(column, NumberColumn):
        values, _ = table.numbers(name_in_table)
        scores = column.standardised(values)
        if name not in encoder.vector_parts and _has_outliers(scores, totals, inside):
            oddities.append(("outliers", True))
    if isinstance(column, DateColumn) and ("numbers", True) in oddities:
        values, _ = table.numbers(name_in_table)
        if np.nanmin(values) < np.nanmax(values):  # A single number may be a code for no date.
            oddities = [("undated", True)]
    if isinstance(column, CategoryColumn):
        if column.merged and local.filled:  # 1 at one site and "yes" at another are read alike
            oddities = []
        if _has_unseen_values(table, name_in_table, column, others, inside):
            oddities.append(("unseen", True))
    return oddities


def units_of(table: Table, encoder: TableEncoder, inside: bool) -> dict[str, str]:
    """Return the unit of each column of numbers that has one. A tiny site discloses none."""
    if inside and len(table) < COMMON_ROWS:
        return {}
    units = {}
    for column in encoder.columns:
        if isinstance(column, NumberColumn) and column.name not in encoder.vector_parts:
            unit = table.unit(table.named(column.name, "A feature is missing"))
            if unit:
                units[column.name] = unit
    return units


def _profile_oddities(
    local: Profile, others: Profile, totals: Profile, inside: bool
) -> Iterator[tuple[Oddity, bool]]:
    """Yield each oddity that the profiles show, and whether it is clear."""
    if local.filled < 0.1 * local.rows and others.filled > 0.5 * others.rows:
        yield "empty", True
    if not local.filled or others.filled < COMMON_ROWS:
        return

    number_share = local.numbers / local.filled
    gap = number_share - others.numbers / others.filled
    is_mixed = 0.05 < number_share < 0.95
    if abs(gap) > 0.3 and not is_mixed:
        yield ("numbers" if gap > 0 else "text"), abs(gap) > 0.8

    mostly_zero = local.numbers >= 2 * COMMON_ROWS and local.nonzero < 0.1 * local.numbers
    if mostly_zero and others.nonzero > 0.9 * others.numbers > 0:
        yield "zero", True

    if local.nonzero and others.nonzero >= COMMON_ROWS:
        yield from _size_oddities(local, others, totals, inside)


def _size_oddities(
    local: Profile, others: Profile, totals: Profile, inside: bool
) -> Iterator[tuple[Oddity, bool]]:
    """Compare the means of log |x|.

    A shift is clear if it is large beside the spread of all other rows, and faint if it is large
    only beside the spread within sites.
    """
    mean = others.logs / others.nonzero
    variance = others.log_squares / others.nonzero - mean**2
    shift = local.logs / local.nonzero - mean
    clear_bound = _MIN_DEVIATIONS * (1 + 1 / local.nonzero) * math.sqrt(max(variance, 0))
    bound = clear_bound
    if inside:
        deviation_within_sites = math.sqrt(totals.log_spread / totals.nonzero)
        bound = min(clear_bound, (_MIN_DEVIATIONS + 1) * deviation_within_sites)
    if abs(shift) > max(bound, math.log(_MIN_FACTOR)):
        yield ("larger" if shift > 0 else "smaller"), abs(shift) > clear_bound


def _has_outliers(scores: np.ndarray, totals: Profile, inside: bool) -> bool:
    """Say whether some standard scores lie far beyond those of the other rows."""
    scores = scores[np.isfinite(scores)].clip(-1e100, 1e100)
    if inside:
        other_count = totals.numbers - len(scores)
        if other_count < 4 * COMMON_ROWS:
            return False
        # Over all sites, the scores add up to 0, and their squares to their number. That gives
        # the mean and the variance at the other sites.
        mean = -scores.sum() / other_count
        variance = (totals.numbers - scores @ scores) / other_count - mean**2
        scores = (scores - mean) / math.sqrt(max(variance, 1e-12))

    outliers = int((np.abs(scores) > _OUTLIER_SCORE).sum())
    if not outliers:
        return False
    threshold = 4 * _OUTLIER_MEAN_SQUARE if outliers < 3 else _OUTLIER_MEAN_SQUARE
    return float(np.square(scores).mean()) > threshold


def _has_unseen_values(
    table: Table, name: str, column: CategoryColumn, others: Profile, inside: bool
) -> bool:
    """Say whether far more of the cells have an unknown category than is usual elsewhere.

    The model ignores such a value, so new rows are noted as soon as their share is twice that of
    training. Sites may well differ, so a site is noted only past `_UNKNOWN_SHARE`.
    """
    cells = Counter(
        column.merged.get(cell, cell) for cell in table.map_cells(as_categories, name) if cell
    )
    here = np.array([cells[value] for value in column.values], np.int64)
    elsewhere = np.array(column.counts)
    if inside:  # the totals have only the values that are common at this site
        elsewhere = elsewhere - np.where(here >= COMMON_ROWS, here, 0)
    if not cells or not elsewhere.any():
        return False
    unknown = cells.total() - int(here[elsewhere > 0].sum())
    share = unknown / cells.total()
    usual_share = max(0.0, 1 - int(elsewhere.sum()) / max(float(others.filled), 1))
    if not inside:
        return share > 2 * usual_share
    return unknown >= COMMON_ROWS and usual_share <= _UNKNOWN_SHARE < share - usual_share


def site_notes(sites: Mapping[str, Oddities]) -> tuple[list[str], dict[str, str]]:
    """Return the notes on the sites' oddities, and each column's most common unit.

    A faint oddity is noted only if no site has a clear one in that column.
    """
    clear_columns = {name for oddities in sites.values() for name in oddities.clear}
    sites_by_finding: dict[str, list[str]] = {}
    sites_by_unit: dict[str, dict[str, list[str]]] = {}  # by column, then by unit
    for site, oddities in sites.items():
        faint = {name: kind for name, kind in oddities.faint.items() if name not in clear_columns}
        for finding in _findings(oddities.clear | faint, "at the other sites"):
            sites_by_finding.setdefault(finding, []).append(site)
        for name, unit in oddities.units.items():
            sites_by_unit.setdefault(name, {}).setdefault(unit, []).append(site)

    notes = [f"Check at {some(names)}: {finding}" for finding, names in sites_by_finding.items()]
    common_units = {}
    for name, by_unit in sites_by_unit.items():
        common_units[name], _ = max(by_unit.items(), key=lambda item: len(item[1]))
        if len(by_unit) > 1:
            # A unit is part of a cell, which a note of the run must not quote.
            where = "; another ".join(f"at {some(names)}" for names in by_unit.values())
            note = f"Check the units of {name!r}, which are not converted: one {where}."
            # Without a difference in size, the names may be two spellings of one unit.
            sizes_differ = any(_differs_in_size(oddities, name) for oddities in sites.values())
            notes.append(as_fault(note) if sizes_differ else note)
    return notes, common_units


def _differs_in_size(oddities: Oddities, column: str) -> bool:
    return (oddities.faint | oddities.clear).get(column) in ("larger", "smaller")


def new_row_notes(table: Table, encoder: TableEncoder) -> list[str]:
    """Return notes on the columns in which new rows differ from the training rows."""
    oddities = compare(with_parts(table, encoder.vectors), encoder, inside=False)
    findings = [*_findings(oddities.clear, "in training")]
    for name, unit in oddities.units.items():
        if encoder.units.get(name, unit) != unit:
            findings.append(f"{name!r}: its cells name another unit than in training.")
    return [f"Check in {table.source}: {finding}" for finding in findings]


def _findings(oddities: Mapping[str, Oddity], others: str) -> Iterator[str]:
    """Yield a sentence for each kind of oddity. ``others`` says where the other rows are."""
    for kind, template in _FINDINGS.items():
        names = [repr(name) for name, oddity in oddities.items() if oddity == kind]
        if names:
            yield template.format(columns=some(names), others=others)


def label_notes(counts: Mapping[str, list[int]], classes: list[str]) -> Iterator[str]:
    """Yield a note on each site whose labels are nearly all of classes that no other site has.

    Args:
        counts: By site, its number of rows in each class.
        classes: The classes' names.
    """
    totals = np.sum(list(counts.values()), 0)
    for site, site_counts in counts.items():
        only_here = np.flatnonzero((totals == site_counts) & (totals > 0))
        if len(only_here) > 1 and 0.9 * sum(site_counts) < totals[only_here].sum() < totals.sum():
            names = some(repr(classes[number]) for number in only_here)
            yield (
                f"Check at {site}: its labels {names} occur at no other site. If they are other "
                "names for the same classes, write them alike."
            )
