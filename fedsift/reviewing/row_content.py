"""The user's own rows at one site, as the review page shows and searches them."""

from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedsift.core.arrays import Indices
from fedsift.data.cells import folded
from fedsift.data.identity import row_name
from fedsift.data.images.decoding import Picture
from fedsift.reports.wording.cells import cell_text
from fedsift.reviewing.reasons import SignIndex
from fedsift.store.review_file import StoredReview

_PREVIEW_CELLS = 8
_MAX_PREVIEW_LENGTH = 200
_MAX_CELL_LENGTH = 20_000


class RowContent:
    """A site's n rows, each by its place. Nothing is unpacked or indexed before it is needed.

    Args:
        stored: What the audit left in the site's review.safetensors.
    """

    def __init__(self, stored: StoredReview) -> None:
        assert stored.site.sheet
        self._site = stored.site
        self._sheet = stored.site.sheet
        self._kinds = {folded(name): kind for name, kind in stored.columns.items()}

    @property
    def has_images(self) -> bool:
        """Whether the rows have a column of images."""
        return bool(self._sheet.image)

    @property
    def source_order(self) -> Indices:
        """The n places in the order in which the rows were read, file after file."""
        return self._sheet.order

    @cached_property
    def signs(self) -> SignIndex:
        """The words, categories and ranges of numbers that each row has."""
        return SignIndex(self._table, self._kinds)

    def name(self, place: int) -> str:
        """Return a row's `row_name`."""
        row_id = None if self._site.ids is None else self._site.ids[place]
        return row_name(row_id, self._site.rows[place])

    def origin(self, place: int) -> str:
        """Return the site's name, and the row's file if the site has several."""
        if self._site.files is None or not self._has_several_files:
            return self._site.name
        return f"{self._site.name} · {self._site.files[place]}"

    def cells(self, place: int) -> list[dict[str, str | bool]]:
        """Return each cell's ``column`` and ``text``, and whether its column ``is_text``.

        The columns of ids and of sites are left out, as the row's heading shows both.
        """
        return [
            {
                "column": name,
                "text": cell_text(self._table[name][place], _MAX_CELL_LENGTH),
                "is_text": self._is_text(name),
            }
            for name in self._shown_columns
        ]

    def preview(self, place: int) -> str:
        """Return one line about a row: its texts, and then its first other features."""
        parts = []
        for name in self._preview_columns:
            text = cell_text(self._table[name][place], _MAX_PREVIEW_LENGTH)
            if text:
                parts.append(text if self._is_text(name) else f"{name}: {text}")
        return cell_text(" · ".join(parts), _MAX_PREVIEW_LENGTH)

    def picture(self, place: int) -> Picture | None:
        """Return the path or the content of a row's image, or None if it has none."""
        if not self._sheet.image:
            return None
        if self._sheet.paths:
            return self._sheet.paths[place]
        content: bytes | None = self._table[self._sheet.image][place].as_py()
        return content

    @cached_property
    def names(self) -> pa.Array:
        """Each row's `name`."""
        return pa.array(map(self.name, range(len(self._site.rows))), pa.large_string())

    def as_texts(self) -> pa.Array:
        """Return each row's name, id and cells as one text. Lists and bytes are left out."""
        columns = [self.names]
        if self._site.ids is not None:
            columns.append(pa.array(self._site.ids))
        for name in self._shown_columns:
            kind = self._table[name].type
            if not pa.types.is_nested(kind) and kind not in (pa.binary(), pa.large_binary()):
                columns.append(self._table[name].combine_chunks())
        texts = [column.cast(pa.large_string()) for column in columns]
        space = pa.scalar(" ", pa.large_string())
        return pc.binary_join_element_wise(*texts, space, null_handling="replace")

    @cached_property
    def _table(self) -> pa.Table:
        return self._sheet.take(np.arange(len(self._site.rows)))

    @cached_property
    def _has_several_files(self) -> bool:
        return self._site.files is not None and len(set(self._site.files)) > 1

    @cached_property
    def _shown_columns(self) -> list[str]:
        """All columns but the label's, the heading's, and one that holds the images themselves."""
        hidden = [self._sheet.label, None if self._sheet.paths else self._sheet.image]
        names = [name for name in self._table.column_names if name not in hidden]
        return [name for name in names if not self._repeats_heading(name)]

    @cached_property
    def _preview_columns(self) -> list[str]:
        features = [name for name in self._shown_columns if folded(name) in self._kinds]
        features.sort(key=self._is_text, reverse=True)
        return features[:_PREVIEW_CELLS]

    def _repeats_heading(self, column: str) -> bool:
        """Say whether a column is no feature, and holds just the rows' ids or the site's name."""
        if folded(column) in self._kinds:
            return False
        cells = self._table[column]
        if not pa.types.is_string(cells.type) and not pa.types.is_large_string(cells.type):
            return False
        if cells.unique().to_pylist() == [self._site.name]:
            return True
        return self._site.ids is not None and np.array_equal(cells.to_numpy(), self._site.ids)

    def _is_text(self, column: str) -> bool:
        return self._kinds.get(folded(column)) not in (None, "number", "category", "date")
