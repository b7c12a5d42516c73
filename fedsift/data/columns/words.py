"""Free text as hashed words, which needs no vocabulary to be shared."""

import pandas as pd
from scipy import sparse

from fedsift.data.cells import categories

BUCKETS = 2048
FINE_BUCKETS = 2**16  # of `hashed_pieces`, of which only the common ones are kept

_UNSPACED = "[\u0e00-\u0e7f\u3040-\u9fff]"  # scripts in which each character counts as a word
WORD = rf"{_UNSPACED}|\w+"


def count_words(cells: pd.Series) -> pd.Series:
    """Return about how many words each cell has. A letter of an unspaced script is half of one."""
    text = categories(cells).astype("string")
    spaces, unspaced = (text.str.count(mark).astype(float) for mark in (" ", _UNSPACED))
    return spaces + unspaced / 2 + (text != "").astype(float)


def hashed_words(cells: pd.Series, buckets: int) -> sparse.csr_array:
    """Mark the buckets that each cell's words fall into. Fewer buckets fold the same ones."""
    return _hashed(cells, buckets, token_pattern=WORD)


def hashed_pieces(cells: pd.Series) -> sparse.csr_array:
    """Mark the words in the first half of the buckets, and their runs of four letters in the rest.

    A word that is too rare to count still has pieces that are common.
    """
    half = FINE_BUCKETS // 2
    pieces = _hashed(cells, half, analyzer="char_wb", ngram_range=(4, 4), strip_accents="unicode")
    return sparse.hstack([hashed_words(cells, half), pieces], format="csr")


def _hashed(cells: pd.Series, buckets: int, **tokens: object) -> sparse.csr_array:
    from sklearn.feature_extraction.text import HashingVectorizer  # slow to import

    marks = {"binary": True, "norm": None, "alternate_sign": False}
    hasher = HashingVectorizer(n_features=buckets, **marks, **tokens)
    return sparse.csr_array(hasher.transform(categories(cells)))
