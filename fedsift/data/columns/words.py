"""Free text as hashed words, which needs no vocabulary to be shared."""

import pandas as pd
from scipy import sparse

from fedsift.data.cells import as_categories

BUCKETS = 2048
FINE_BUCKETS = 2**16  # of `hashed_pieces`, of which only the common ones are kept

_UNSPACED = "[\u0e00-\u0e7f\u3040-\u9fff]"  # scripts in which each character counts as a word
WORD = rf"{_UNSPACED}|\w+"


def count_words(cells: pd.Series) -> pd.Series:
    """Return about how many words each cell has. A letter of an unspaced script is half of one."""
    text = as_categories(cells).astype("string")
    spaces = text.str.count(" ").astype(float)
    unspaced_letters = text.str.count(_UNSPACED).astype(float)
    return spaces + unspaced_letters / 2 + (text != "").astype(float)


def hashed_words(cells: pd.Series, buckets: int) -> sparse.csr_array:
    """Return n × buckets, marking the buckets that each cell's words fall into.

    With a divisor of ``buckets`` in its place, a word's bucket is the remainder of this one.
    """
    return _hashed(cells, buckets, token_pattern=WORD)


def hashed_pieces(cells: pd.Series) -> sparse.csr_array:
    """Mark the words in the first half of the buckets, and their runs of four letters in the rest.

    A word that is too rare to count still has pieces that are common.
    """
    half = FINE_BUCKETS // 2
    pieces = _hashed(cells, half, analyzer="char_wb", ngram_range=(4, 4), strip_accents="unicode")
    return sparse.hstack([hashed_words(cells, half), pieces], format="csr")


def _hashed(cells: pd.Series, buckets: int, **tokenising: object) -> sparse.csr_array:
    from sklearn.feature_extraction.text import HashingVectorizer  # slow to import

    hasher = HashingVectorizer(
        n_features=buckets, binary=True, norm=None, alternate_sign=False, **tokenising
    )
    return sparse.csr_array(hasher.transform(as_categories(cells)))
