"""Free text as hashed words, which needs no vocabulary to be shared."""

import pandas as pd
from scipy import sparse

from fedsift.data.cells import categories

BUCKETS = 2048
FINE_BUCKETS = 2**14  # of which only the common ones are kept

_UNSPACED = "[\u0e00-\u0e7f\u3040-\u9fff]"  # scripts in which each character counts as a word


def count_words(text: pd.Series) -> int:
    """Return about how many words some tidy text has."""
    text = text[text != ""].astype("string")
    return len(text) + int(text.str.count(" ").sum() + text.str.count(_UNSPACED).sum() // 2)


def hashed_words(cells: pd.Series, buckets: int) -> sparse.csr_array:
    """Mark the buckets that each cell's words fall into. Fewer buckets fold the same ones."""
    from sklearn.feature_extraction.text import HashingVectorizer  # slow to import

    hasher = HashingVectorizer(
        token_pattern=rf"{_UNSPACED}|\w+",
        n_features=buckets,
        binary=True,
        norm=None,
        alternate_sign=False,
    )
    return sparse.csr_array(hasher.transform(categories(cells)))
