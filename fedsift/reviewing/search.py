"""Search the rows under review by id and content. Case and accents do not matter."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedsift.core.arrays import Mask
from fedsift.reviewing.row_content import RowContent


class SearchIndex:
    """The text of all sites' rows, site after site.

    Args:
        contents: The user's own rows at each site.
    """

    def __init__(self, contents: Sequence[RowContent]) -> None:
        self._names = _plain(pa.concat_arrays([content.names for content in contents]))
        self._texts = _plain(pa.concat_arrays([content.as_texts() for content in contents]))

    def containing(self, search: str) -> Mask:
        """Mark the rows that have every word of a search, be it as part of a longer one."""
        found = np.ones(len(self._texts), bool)
        for word in _plain_search(search).split():
            found &= np.asarray(pc.match_substring(self._texts, word))
        return found

    def named(self, search: str) -> Mask:
        """Mark the rows whose name is just what was searched for."""
        return np.asarray(pc.equal(self._names, _plain_search(search)))


def _plain_search(search: str) -> str:
    return str(_plain(pa.array([search]))[0].as_py())


def _plain(texts: pa.Array) -> pa.Array:
    """Return texts in lower case, and without accents."""
    decomposed = pc.utf8_normalize(texts, "NFKD")
    return pc.utf8_lower(pc.replace_substring_regex(decomposed, r"\p{Mn}", ""))
