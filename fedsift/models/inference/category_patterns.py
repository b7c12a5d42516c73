"""Regular expressions, in RE2's syntax, for all the ways to spell a category.

`cells.as_categories` normalises a cell, and then compares it with the category. ONNX has no
operator that does so, and RE2's own folding of case misses letters such as ß, İ and ﬁ. So the
normalisation is inverted here: each piece of the category becomes the set of characters that fold
to it.
"""

import re
import unicodedata
from collections import defaultdict
from functools import cache
from itertools import islice, permutations

from fedsift.data.cells import folded

_INVISIBLE = r"[\x{200b}\x{feff}]*"  # which may stand anywhere
_CODE_POINTS = 0x30000  # past these, no character has a case or a decomposition
_MAX_ACCENT_ORDERS = 24  # all orders of up to four accents on one letter


def category_pattern(value: str) -> str:
    """Return a pattern that fully matches the cells that `as_categories` reads as a value."""
    space_characters = _characters_by_folding()[""]
    space = f"(?:{_any_of(space_characters)})"
    words = [_word_pattern(_decomposed(word)) for word in value.split()]
    # A spreadsheet's cell may have an apostrophe before what would read as a formula.
    formula_guard = "'?" if value.startswith(tuple("-=+@'")) else ""
    # A whole number may be written as 3.0 or 3,00.
    is_whole_number = re.fullmatch(r"[+-]?\d+", value)
    decimal_zeros = f"(?:[.,]0+{_INVISIBLE})?" if is_whole_number else ""
    body = formula_guard + f"{space}+".join(words) + decimal_zeros
    return f"{_INVISIBLE}{space}*{body}{space}*"


def _decomposed(text: str) -> str:
    return unicodedata.normalize("NFD", text)


@cache
def _characters_by_folding() -> dict[str, str]:
    """Return, for each folded and decomposed text, the other characters that give it.

    For example, ``"ss"`` has ß and ẞ, and ``""`` has every kind of space.
    """
    characters: dict[str, str] = defaultdict(str)
    for character in map(chr, range(_CODE_POINTS)):
        folding = _decomposed(folded(unicodedata.normalize("NFC", character)))
        if folding != character:
            characters[folding] += character
    return dict(characters)


def _any_of(characters: str) -> str:
    """Match one of some characters, and any invisible ones after it."""
    codes = "".join(f"\\x{{{ord(character):x}}}" for character in characters)
    return f"[{codes}]{_INVISIBLE}"


def _word_pattern(word: str) -> str:
    """Match a decomposed word. A letter with several accents may have them in another order."""
    pattern = ""
    pending = ""  # the letters since the last one with several accents
    for letter in _split_letters(word):
        accent_count = len(letter) - 1
        if accent_count <= 1:
            pending += letter
            continue
        alternatives = [_spellings(form) for form in _accent_orders(letter)]
        pattern += _spellings(pending) + _either(alternatives)
        pending = ""
    return pattern + _spellings(pending)


def _split_letters(word: str) -> list[str]:
    """Split a decomposed word into letters, each a base character followed by its accents."""
    letters: list[str] = []
    for character in word:
        if letters and unicodedata.combining(character):
            letters[-1] += character
        else:
            letters.append(character)
    return letters


def _accent_orders(letter: str) -> list[str]:
    """Return a letter with its accents in each order that Unicode takes for the same letter."""
    orders = islice(permutations(letter[1:]), _MAX_ACCENT_ORDERS)
    forms = {letter[0] + "".join(accents) for accents in orders}
    return sorted(form for form in forms if _decomposed(form) == letter)


def _spellings(text: str) -> str:
    """Match each sequence of characters whose foldings join to a text.

    Either a character ends at the text's middle, or one covers it, as ß does in "strasse".
    Halving keeps the pattern small even where such characters could overlap, as in "ssss".
    """
    characters = _characters_by_folding()
    if not text:
        return ""
    if len(text) == 1:
        return _any_of(text + characters.get(text, ""))
    middle = len(text) // 2
    options = [_spellings(text[:middle]) + _spellings(text[middle:])]
    for start in range(middle):
        for end in range(middle + 1, len(text) + 1):
            covering = characters.get(text[start:end])
            if covering:
                before = _spellings(text[:start])
                after = _spellings(text[end:])
                options.append(before + _any_of(covering) + after)
    return _either(options)


def _either(patterns: list[str]) -> str:
    if len(patterns) == 1:
        return patterns[0]
    return f"(?:{'|'.join(patterns)})"
