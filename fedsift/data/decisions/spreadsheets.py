"""Names that come back from a spreadsheet, which saves whatever looks like a number as one.

So ``007`` returns as ``7``, ``250.10`` as ``250.1``, and a long id with only its first 15 digits.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from decimal import ROUND_DOWN, Context

_NUMBER = re.compile(r"[+-]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][+-]?[0-9]{1,3})?")
_SPREADSHEET_DIGITS = Context(prec=15, rounding=ROUND_DOWN)


def as_saved(cell: str) -> str | None:
    """Return the number that a spreadsheet makes of a cell, in plain digits, or None for text."""
    if not _NUMBER.fullmatch(cell):
        return None
    number = _SPREADSHEET_DIGITS.create_decimal(cell.replace(",", "."))
    return format(number.normalize(_SPREADSHEET_DIGITS), "f")


def unprotected(cell: str) -> str:
    """Remove the brackets that `Spellings.protected` puts around a number."""
    inside = cell[1:-1]
    if cell.startswith("[") and cell.endswith("]") and _NUMBER.fullmatch(inside):
        return inside
    return cell


class Spellings:
    """Tells which of some names a cell may stand for.

    Args:
        names: Such as a run's classes, or the ids of its rows.
        fold: Removes the differences that do not tell these names apart, such as case.
    """

    def __init__(self, names: Iterable[str], fold: Callable[[str], str] = str) -> None:
        self._fold = fold
        self._by_text: dict[str, str] = {}
        self._by_number: dict[str, list[str]] = defaultdict(list)
        self._fragile: set[str] = set()  # the names that a spreadsheet would change
        for name in dict.fromkeys(names):
            self._by_text[fold(name)] = name
            number = as_saved(name)
            if number is not None:
                self._by_number[number].append(name)
            if number not in (None, name):
                self._fragile.add(name)

    def meanings(self, cell: str) -> list[str]:
        """Return the names that a cell may stand for.

        There are several if a spreadsheet saves them as one number, as it does ``1`` and ``01``.
        """
        if cell in self._fragile:  # no spreadsheet has touched it
            return [cell]
        number = as_saved(cell)
        if number in self._by_number:
            return self._by_number[number]
        for text in (cell, unprotected(cell)):
            folded = self._fold(text)
            if folded in self._by_text:
                return [self._by_text[folded]]
        return []

    def are_intact(self, cells: Iterable[str]) -> bool:
        """Say whether a column still holds a name that a spreadsheet would have changed."""
        return not self._fragile.isdisjoint(cells)

    def protected(self, name: str) -> str:
        """Put a name in brackets, if a spreadsheet would confuse it with another."""
        number = as_saved(name)
        if number is not None and len(self._by_number.get(number, ())) > 1:
            return f"[{name}]"
        return name
