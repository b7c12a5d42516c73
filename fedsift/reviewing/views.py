"""What the review page shows, as plain values."""

from dataclasses import asdict
from typing import Any, Literal

import numpy as np
import pandas as pd
from pydantic import BaseModel, Field

from fedsift.auditing.stages.sampling import NEXT_DECISIONS
from fedsift.core.evidence import NO_LABEL
from fedsift.data.labels.coding import given_names
from fedsift.reports.noise_wording import noise_words
from fedsift.reports.site_page import cell_text
from fedsift.reviewing.reasons import similar_rows
from fedsift.reviewing.review import Review
from fedsift.reviewing.site_review import SiteReview

PAGE_ROWS = 50

_PREVIEW_CELLS, _PREVIEW_LETTERS = 8, 160
_MOST_LETTERS = 20_000


class Filters(BaseModel):
    """An empty one lets every row through."""

    site: str = ""
    original: str = ""
    suggested: str = ""
    action: str = ""
    show: Literal["waiting", "decided", "all"] = "waiting"
    order: Literal["ask", "suspicion"] = "ask"
    start: int = Field(0, ge=0)
    count: int = Field(PAGE_ROWS, ge=1, le=PAGE_ROWS)


def overview(review: Review, filters: Filters) -> dict[str, Any]:
    """Return the progress, the estimates, and a page of the rows that pass the filters."""
    rows, noise = review.rows(), review.noise()
    waiting, answers = rows["decision"] == "", rows["answer"].to_numpy()
    coming = rows["suspicion"][waiting][:NEXT_DECISIONS]
    chosen = _filtered(rows.assign(site=np.array(review.names, object)[rows["at"]]), filters)
    page = chosen[filters.start :][: filters.count].drop(columns="turn").to_dict("records")
    return {
        "classes": review.classes,
        "sites": review.names,
        "total": len(rows),
        "decided": int((~waiting).sum()),
        "changed": int(((answers >= 0) & (rows["decision"] != rows["original"])).sum()),
        "unlearned": int((~waiting & np.isfinite(rows["turn"])).sum()),
        "noise": noise | dict(zip(("name", "words"), noise_words(noise), strict=True)),
        "coming": len(coming),
        "finds": None if noise["estimate"] is None else float(coming.sum()),
        "matching": len(chosen),
        "rows": [row | _preview(review.sites[row["at"]], row["place"]) for row in page],
    }


def _filtered(rows: pd.DataFrame, filters: Filters) -> pd.DataFrame:
    for name in ("site", "original", "suggested", "action"):
        if wanted := getattr(filters, name):
            rows = rows[rows[name] == wanted]
    if filters.show != "all":
        rows = rows[(rows["answer"] == NO_LABEL) == (filters.show == "waiting")]
    if filters.order == "suspicion":
        return rows.sort_values("suspicion", ascending=False, kind="stable")
    return rows


def row_view(site: SiteReview, place: int) -> dict[str, Any]:
    """Return a row's verdict, its cells, and the reasons for and against its label."""
    row: dict[str, Any] = site.opinions().iloc[[place]].to_dict("records")[0]
    decided, posterior = site.site, site.beliefs.posterior
    suggested = pd.Index(site.classes).get_indexer([row["suggested"]])[0]
    ranked = [suggested, *np.flatnonzero(np.array(site.classes) == row["original"])]
    pair = pd.unique(np.array([*ranked, *(-posterior[place]).argsort()]))
    pair = pair[pair >= 0][:2]
    weights = np.where(site.decisions.fixed[:, None], decided.evidence[:, pair], posterior[:, pair])
    near = similar_rows(site.stored.grounds.rows.inputs, place)
    labels = given_names(decided.evidence[near], site.classes)
    return row | {
        "site": site.name,
        "place": place,
        "file": site.table["file"][place] if "file" in site.table else None,
        "image": site.has_images,
        "cells": [
            [name, cell_text(cell, _MOST_LETTERS)] for name, cell in site.shown(place).items()
        ],
        "pair": [site.classes[number] for number in pair],
        "signs": [asdict(sign) for sign in site.signs.telling(place, weights)],
        "similar": [
            {"place": at, "label": label, "decided": bool(site.decisions.fixed[at])}
            | _preview(site, at)
            for at, label in zip(near.tolist(), labels, strict=True)
        ],
    }


def _preview(site: SiteReview, place: int) -> dict[str, Any]:
    cells = list(site.shown(place, _PREVIEW_CELLS).values())
    text = " · ".join(filter(None, (cell_text(cell, _PREVIEW_LETTERS) for cell in cells)))
    return {"preview": cell_text(text, _PREVIEW_LETTERS), "image": site.has_images}
