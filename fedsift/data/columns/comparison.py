"""Set some rows beside the totals of all sites, and name the columns that stand apart.

A site takes its own part out of the totals first. New rows have none in them.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from fedsift.core.errors import some
from fedsift.data.cells import categories
from fedsift.data.columns.encoders import CategoryColumn, NumberColumn, Profile, TableEncoder
from fedsift.data.columns.summaries import COMMON_ROWS
from fedsift.data.columns.survey import profile
from fedsift.data.columns.vectors import with_parts
from fedsift.data.tables import Table

Oddity = Literal["empty", "zero", "numbers", "text", "larger", "smaller", "outliers", "unseen"]

_FINDINGS: dict[Oddity, str] = {
    "empty": "{columns}: empty, unlike {others}.",
    "zero": "{columns}: 0 in nearly every row, unlike {others}. If 0 means missing, empty those.",
    "numbers": "{columns}: numbers, but text or dates {others}. Write them alike.",
    "text": "{columns}: text or dates, but numbers {others}. Write them alike.",
    "larger": "{columns}: far larger than {others}. Check the unit and the decimal mark.",
    "smaller": "{columns}: far smaller than {others}. Check the unit and the decimal mark.",
    "outliers": "{columns}: some numbers lie far beyond those {others}. If one such as -999 "
    "means missing, empty those cells.",
    "unseen": "{columns}: values that are not known {others}. Check their spelling, and "
    "whether a spreadsheet has turned them into dates or numbers.",
}
_APART = 3  # deviations, between the mean logarithms of the numbers
_LEAST_FACTOR = 1.5
_UNKNOWN_SHARE = 0.2  # of a site's categories, which it may have to itself without a note
_FAR, _FAR_SQUARE = 8, 25  # in standard scores: an outlier, and the mean square that they cause


@dataclass(frozen=True)
class Oddities:
    """The columns in which it stands apart from the totals, and how; the units in its cells."""

    clear: dict[str, Oddity]
    faint: dict[str, Oddity]  # as when half of the sites differ from the other half
    units: dict[str, Annotated[str, Field(max_length=8)]]


def compare(table: Table, encoder: TableEncoder, inside: bool) -> Oddities:
    """``inside`` says whether these rows are among the totals."""
    found = Oddities({}, {}, units_of(table, encoder, inside))
    columns = {column.name: column for column in encoder.columns}
    for name, totals in encoder.profiles.items():
        if name not in columns and not inside:
            continue
        spelled, column = table.named(name, "A feature is missing"), columns.get(name)
        own = profile(table, spelled, coarse=inside)
        others = Profile._make(np.subtract(totals, own)) if inside else totals
        if (inside and own.rows < COMMON_ROWS) or others.rows < COMMON_ROWS:
            continue
        odd = [*_by_profile(own, others, totals, inside)]
        if isinstance(column, NumberColumn):
            scores = column.standardised(table.numbers(spelled)[0])
            if name not in encoder.vector_parts and _has_outliers(scores, totals, inside):
                odd.append(("outliers", True))
        if isinstance(column, CategoryColumn):
            odd = [] if column.merged and own.filled else odd
            odd += [("unseen", True)] * _is_unseen(table, spelled, column, others, inside)
        if odd:
            oddity, clear = max(odd, key=lambda pair: pair[1])
            (found.clear if clear else found.faint)[name] = oddity
    return found


def units_of(table: Table, encoder: TableEncoder, inside: bool) -> dict[str, str]:
    """Return the units in the columns of numbers. Very few rows do not give theirs away."""
    if inside and len(table) < COMMON_ROWS:
        return {}
    numbers = (column.name for column in encoder.columns if isinstance(column, NumberColumn))
    plain = (name for name in numbers if name not in encoder.vector_parts)
    return {n: unit for n in plain if (unit := table.unit(table.named(n, "A feature is missing")))}


def _by_profile(
    own: Profile, others: Profile, totals: Profile, inside: bool
) -> Iterator[tuple[Oddity, bool]]:
    """Yield each oddity, and whether it is clear."""
    if own.filled < 0.1 * own.rows and others.filled > 0.5 * others.rows:
        yield "empty", True
    if not own.filled or others.filled < COMMON_ROWS:
        return
    share = own.numbers / own.filled
    if abs(gap := share - others.numbers / others.filled) > 0.3 and not 0.05 < share < 0.95:
        yield "numbers" if gap > 0 else "text", abs(gap) > 0.8
    zeros = own.numbers >= 2 * COMMON_ROWS and own.sized < 0.1 * own.numbers
    if zeros and others.sized > 0.9 * others.numbers > 0:
        yield "zero", True
    if own.sized and others.sized >= COMMON_ROWS:
        mean = others.logs / others.sized
        variance, shift = others.log_squares / others.sized - mean**2, own.logs / own.sized - mean
        bound = _APART * (1 + 1 / own.sized) * math.sqrt(max(variance, 0))
        within = (_APART + 1) * math.sqrt(totals.log_spread / totals.sized) if inside else bound
        if abs(shift) > max(min(bound, within), math.log(_LEAST_FACTOR)):
            yield "larger" if shift > 0 else "smaller", abs(shift) > bound


def _has_outliers(scores: np.ndarray, totals: Profile, inside: bool) -> bool:
    """Over all sites, the standard scores add up to 0, and their squares to their number."""
    scores = scores[np.isfinite(scores)].clip(-1e100, 1e100)
    if inside:
        if (count := totals.numbers - len(scores)) < 4 * COMMON_ROWS:
            return False
        mean = -scores.sum() / count
        variance = (totals.numbers - scores @ scores) / count - mean**2
        scores = (scores - mean) / math.sqrt(max(variance, 1e-12))
    far = int((np.abs(scores) > _FAR).sum())
    return bool(far) and float(np.square(scores).mean()) > _FAR_SQUARE * (4 if far < 3 else 1)


def _is_unseen(
    table: Table, name: str, column: CategoryColumn, others: Profile, inside: bool
) -> bool:
    """Say whether far more of the cells have an unknown category than is usual elsewhere.

    The model ignores such a value, so new rows are noted as soon as their share is twice that of
    training. Sites may well differ, so a site is noted only past `_UNKNOWN_SHARE`.
    """
    cells = Counter(column.merged.get(cell, cell) for cell in table.each(categories, name) if cell)
    here = np.array([cells[value] for value in column.values], np.int64)
    elsewhere = np.array(column.counts) - inside * here * (here >= COMMON_ROWS)
    if not cells or not elsewhere.any():
        return False
    unknown = cells.total() - int(here[elsewhere > 0].sum())
    share = unknown / cells.total()
    usual_share = max(0.0, 1 - int(elsewhere.sum()) / max(float(others.filled), 1))
    if not inside:
        return share > 2 * usual_share
    return unknown >= COMMON_ROWS and usual_share <= _UNKNOWN_SHARE < share - usual_share


def site_notes(sites: Mapping[str, Oddities]) -> tuple[list[str], dict[str, str]]:
    """Return what to tell of the sites' oddities, and each column's commonest unit."""
    clear = {name for own in sites.values() for name in own.clear}
    alike: dict[str, list[str]] = {}
    units: dict[str, dict[str, list[str]]] = {}
    for site, own in sites.items():
        faint = {name: oddity for name, oddity in own.faint.items() if name not in clear}
        for finding in _findings(own.clear | faint, "at the other sites"):
            alike.setdefault(finding, []).append(site)
        for name, unit in own.units.items():
            units.setdefault(name, {}).setdefault(unit, []).append(site)
    notes = [f"Check at {some(names)}: {finding}" for finding, names in alike.items()]
    for name, by_unit in units.items():
        if len(by_unit) > 1:
            # A unit is part of a cell, which a note of the run must not quote.
            where = "; another ".join(f"at {some(names)}" for names in by_unit.values())
            notes.append(f"Check the units of {name!r}, which are not converted: one {where}.")
    return notes, {name: max(by, key=lambda unit: len(by[unit])) for name, by in units.items()}


def new_row_notes(table: Table, encoder: TableEncoder) -> list[str]:
    found = compare(with_parts(table, encoder.vectors), encoder, inside=False)
    findings = [*_findings(found.clear, "in training")]
    for name, unit in found.units.items():
        if encoder.units.get(name, unit) != unit:
            findings.append(f"{name!r}: its cells name another unit than in training.")
    return [f"Check in {table.source}: {finding}" for finding in findings]


def _findings(oddities: Mapping[str, Oddity], others: str) -> Iterator[str]:
    for kind, finding in _FINDINGS.items():
        if names := [repr(name) for name, oddity in oddities.items() if oddity == kind]:
            yield finding.format(columns=some(names), others=others)


def label_notes(counts: Mapping[str, list[int]], classes: list[str]) -> Iterator[str]:
    """Name each site whose labels are nearly all of classes that no other site has."""
    totals = np.sum([*counts.values()], 0)
    for site, own in counts.items():
        alone = np.flatnonzero((totals == own) & (totals > 0))
        if len(alone) > 1 and 0.9 * sum(own) < totals[alone].sum() < totals.sum():
            yield (
                f"Check at {site}: its labels {some(repr(classes[j]) for j in alone)} occur at no "
                "other site. If they are other names for the same classes, write them alike."
            )
