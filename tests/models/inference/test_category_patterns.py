"""An exported model's patterns match just the cells that training reads as the category."""

import unicodedata

import pandas as pd
import pyarrow.compute as pc

from fedsift.data.cells import as_categories
from fedsift.models.inference.category_patterns import category_pattern

WORDS = [
    *("İzmir", "Izmir", "ızmir", "ﬁne", "oﬃce", "été", "ete", "Straße", "ßs", "Ångström", "ΟΔΟΣ"),
    *("Việt", "Vie\u0302\u0323t", "Vi\u00ea\u0323t", "서울", "がっこう", "ＡＢ１", "ab1", "ǆ", "ŉ"),
    *("a.b (c)", "aXb (c)", "[^x]\\", "7", "7.0", "7,00", "70", "-x", "'-x", "=1+1", "🙂"),
    *("New York", "new\u2003york", "New\u200b York", "NewYork", "s" * 40, "ß" * 20),
    "Ünïcödé présenté à l'été, assessed as difficult; " * 8,
]


def spellings(word):
    for cased in (word, word.upper(), word.lower()):
        for form in ("NFC", "NFD"):
            yield unicodedata.normalize(form, cased)
    yield from (word, f" {word}\u00a0", f"\ufeff{word}\u200b\t")


def test_a_pattern_matches_every_spelling_of_its_category_and_no_other_cell():
    cells = [cell for word in WORDS for cell in spellings(word)]
    read = as_categories(pd.Series(cells)).tolist()
    for value in set(read):
        # Arrow's regular expressions are RE2's, as are those of ONNX.
        matches = pc.match_substring_regex(cells, f"^(?:{category_pattern(value)})$").to_pylist()
        assert matches == [other == value for other in read], value
