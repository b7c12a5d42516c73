"""What the review page shows, as plain values for JSON. The scripts in page/ read these keys."""

from dataclasses import asdict
from typing import Any, Literal

import numpy as np
import pandas as pd
from pydantic import BaseModel, Field

from fedsift.auditing.stages.sampling import NEXT_DECISIONS
from fedsift.core.evidence import NO_LABEL
from fedsift.data.array_types import Indices
from fedsift.data.labels.coding import given_names
from fedsift.reports.noise_wording import noise_words
from fedsift.reports.site_page import cell_text
from fedsift.reviewing.reasons import Sign, similar_rows
from fedsift.reviewing.review import Review
from fedsift.reviewing.site_review import SiteReview

PAGE_ROWS = 50

_PREVIEW_CELLS = 8
_MAX_PREVIEW_LENGTH = 160
_MAX_CELL_LENGTH = 20_000


class Filters(BaseModel):
    """Which rows the page lists, and in what order. An empty text lets every row through.

    Attributes:
        site: The name of the row's site.
        original: The label that the row came with.
        suggested: The class that the audit suggests.
        action: The audit's verdict.
        show: Whether to list the rows without a decision, those with one, or all.
        order: ``ask`` is the review queue, and ``suspicion`` puts the most suspect first.
        start: The number of matching rows to skip.
        count: The number to list.
    """

    site: str = ""
    original: str = ""
    suggested: str = ""
    action: str = ""
    show: Literal["waiting", "decided", "all"] = "waiting"
    order: Literal["ask", "suspicion"] = "ask"
    start: int = Field(0, ge=0)
    count: int = Field(PAGE_ROWS, ge=1, le=PAGE_ROWS)


def overview(review: Review, filters: Filters) -> dict[str, Any]:
    """Return the progress, the estimates, and one page of the rows that pass the filters."""
    rows = review.rows()
    is_waiting = rows["decision"] == ""
    is_relabelled = (rows["answer"].to_numpy() >= 0) & (rows["decision"] != rows["original"])
    # Learning takes decided rows out of the queue, so those still in it have not been learned from.
    is_unlearned = ~is_waiting & np.isfinite(rows["turn"])

    noise = review.noise()
    noise_name, noise_text = noise_words(noise)
    next_suspicions = rows["suspicion"][is_waiting][:NEXT_DECISIONS]
    expected_errors = None if noise["estimate"] is None else float(next_suspicions.sum())

    site_names = np.array(review.names, object)[rows["at"]]
    matching = _apply_filters(rows.assign(site=site_names), filters)
    page = matching[filters.start : filters.start + filters.count].drop(columns="turn")
    page_rows = [
        row | _preview(review.sites[row["at"]], row["place"]) for row in page.to_dict("records")
    ]
    return {
        "classes": review.classes,
        "sites": review.names,
        "total": len(rows),
        "decided": int((~is_waiting).sum()),
        "changed": int(is_relabelled.sum()),
        "unlearned": int(is_unlearned.sum()),
        "noise": noise | {"name": noise_name, "words": noise_text},
        "coming": len(next_suspicions),
        "finds": expected_errors,  # among the coming rows
        "matching": len(matching),
        "rows": page_rows,
    }


def row_view(site: SiteReview, place: int) -> dict[str, Any]:
    """Return a row's verdict, its cells, and the reasons for and against its label."""
    verdict: dict[str, Any] = site.verdicts().iloc[[place]].to_dict("records")[0]
    pair = _rival_classes(site, place, verdict)
    cells = site.row_cells(place)
    return verdict | {
        "site": site.name,
        "place": place,
        "file": site.table["file"][place] if "file" in site.table else None,
        "image": site.has_images,
        "cells": [[name, cell_text(cell, _MAX_CELL_LENGTH)] for name, cell in cells.items()],
        "pair": [site.classes[index] for index in pair],
        "signs": [asdict(sign) for sign in _distinctive_signs(site, place, pair)],
        "similar": _similar_row_views(site, place),
    }


def _apply_filters(rows: pd.DataFrame, filters: Filters) -> pd.DataFrame:
    for column in ("site", "original", "suggested", "action"):
        wanted = getattr(filters, column)
        if wanted:
            rows = rows[rows[column] == wanted]
    if filters.show == "waiting":
        rows = rows[rows["answer"] == NO_LABEL]
    elif filters.show == "decided":
        rows = rows[rows["answer"] != NO_LABEL]
    if filters.order == "suspicion":
        rows = rows.sort_values("suspicion", ascending=False, kind="stable")
    return rows


def _rival_classes(site: SiteReview, place: int, verdict: dict[str, Any]) -> Indices:
    """Return the two classes to compare for a row.

    They are the first two that differ among its suggested class, its original label, and all
    classes from the likeliest down.
    """
    suggested = pd.Index(site.classes).get_indexer([verdict["suggested"]])[0]  # -1 if unknown
    original = np.flatnonzero(np.array(site.classes) == verdict["original"])
    by_probability = (-site.beliefs.posterior[place]).argsort()
    candidates: Indices = pd.unique(np.array([suggested, *original, *by_probability]))
    return candidates[candidates >= 0][:2]


def _distinctive_signs(site: SiteReview, place: int, pair: Indices) -> list[Sign]:
    """Compare two classes. A decided row counts for its class, and any other by its posterior."""
    is_decided = site.decisions.fixed[:, None]
    weights = np.where(is_decided, site.site.evidence[:, pair], site.beliefs.posterior[:, pair])
    return site.signs.most_distinctive(place, weights)


def _similar_row_views(site: SiteReview, place: int) -> list[dict[str, Any]]:
    neighbours = similar_rows(site.stored.grounds.rows.inputs, place)
    labels = given_names(site.site.evidence[neighbours], site.classes)
    is_decided = site.decisions.fixed
    views = []
    for neighbour, label in zip(neighbours.tolist(), labels, strict=True):
        view = {"place": neighbour, "label": label, "decided": bool(is_decided[neighbour])}
        views.append(view | _preview(site, neighbour))
    return views


def _preview(site: SiteReview, place: int) -> dict[str, Any]:
    """Return what a list shows of a row: a line of its first cells, and if it has an image."""
    cells = site.row_cells(place, _PREVIEW_CELLS).values()
    texts = [cell_text(cell, _MAX_PREVIEW_LENGTH) for cell in cells]
    line = " · ".join(text for text in texts if text)
    return {"preview": cell_text(line, _MAX_PREVIEW_LENGTH), "image": site.has_images}
