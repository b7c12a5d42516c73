"""What the review page shows of single rows, as plain values for JSON.

The scripts in page/ read these keys, and get the classes by their indices. A summary or a view
takes the same time however many rows there are. Only the evidence looks at a site's other rows.
"""

from dataclasses import asdict
from typing import Any

import numpy as np
import pandas as pd

from fedsift.core.arrays import Indices
from fedsift.core.errors import InputError
from fedsift.data.images.decoding import encode_image, open_picture
from fedsift.reviewing.reasons import Sign, similar_rows
from fedsift.reviewing.review import Review
from fedsift.reviewing.row_content import RowContent

_CHANCE_DIGITS = 4  # significant, so that unlikely classes keep their order


class RowViews:
    """The rows of a review, each by its key: its index in `Review.rows`.

    Attributes:
        contents: The user's own rows at each site.
    """

    def __init__(self, review: Review) -> None:
        self._review = review
        self.contents = [RowContent(site.stored) for site in review.sites]

    def summary(self, key: int) -> dict[str, Any]:
        """Return what a list shows of a row.

        ``name`` is its `row_name`, and ``origin`` its site and any file. ``given`` lists its
        classes as it came: one, several candidates, or none. ``suggested``, ``suspicion`` and
        ``action`` are as in `Rows`, and ``answer`` is its decision.
        """
        rows = self._review.rows
        site_index, place = self._locate(key)
        site = self._review.sites[site_index]
        content = self.contents[site_index]
        candidates = np.flatnonzero(site.state.original[place]).tolist()
        return {
            "key": key,
            "name": content.name(place),
            "origin": content.origin(place),
            "preview": content.preview(place),
            "has_image": content.has_images,
            "given": candidates if rows.label_text[key] else [],
            "suggested": int(rows.suggested[key]),
            "suspicion": float(rows.suspicion[key]),
            "action": str(rows.action[key]),
            "answer": int(site.answers[place]),
        }

    def view(self, key: int) -> dict[str, Any]:
        """Return a row's summary, its ``cells``, and the ``chances`` of all classes."""
        site_index, place = self._locate(key)
        posterior = self._review.sites[site_index].beliefs.posterior[place]
        return self.summary(key) | {
            "cells": self.contents[site_index].cells(place),
            "chances": [float(f"{chance:.{_CHANCE_DIGITS}g}") for chance in posterior.tolist()],
        }

    def evidence(self, key: int) -> dict[str, Any]:
        """Return a row's ``similar`` rows, and its ``signs`` for a ``pair`` of classes."""
        site_index, place = self._locate(key)
        inputs = self._review.sites[site_index].stored.grounds.rows.inputs
        neighbours = self._review.rows.starts[site_index] + similar_rows(inputs, place)
        pair = self._rival_classes(key)
        return {
            "pair": pair.tolist(),
            "signs": [asdict(sign) for sign in self._distinctive_signs(key, pair)],
            "similar": [self.summary(neighbour) for neighbour in neighbours.tolist()],
        }

    def image(self, key: int, max_side: int) -> bytes:
        """Return a row's image as PNG, with no side longer than ``max_side`` pixels."""
        site_index, place = self._locate(key)
        picture = self.contents[site_index].picture(place)
        if picture is None:
            raise InputError("The row has no image.")
        image = open_picture(picture, max_side)
        image.thumbnail((max_side, max_side))
        return encode_image(image)

    def _locate(self, key: int) -> tuple[int, int]:
        """Return the index of a row's site, and its place there."""
        rows = self._review.rows
        if not 0 <= key < len(rows.site):
            raise InputError("There is no such row.")
        return int(rows.site[key]), int(rows.place[key])

    def _rival_classes(self, key: int) -> Indices:
        """Return the two classes to compare for a row.

        They are the first two that differ among its given label, its suggested class, and all
        classes from the likeliest down.
        """
        rows = self._review.rows
        site_index, place = self._locate(key)
        by_chance = (-self._review.sites[site_index].beliefs.posterior[place]).argsort()
        classes: Indices = pd.unique(np.array([rows.label[key], rows.suggested[key], *by_chance]))
        return classes[classes >= 0][:2]

    def _distinctive_signs(self, key: int, pair: Indices) -> list[Sign]:
        """Compare two classes. A decided row counts for its class, and any other by its chances."""
        site_index, place = self._locate(key)
        site = self._review.sites[site_index]
        answers = site.answers[:, None]
        weights = np.where(answers >= 0, answers == pair, site.beliefs.posterior[:, pair])
        return self.contents[site_index].signs.most_distinctive(place, weights)
