"""Arrange a sweep's cells as the methods and the conditions of one table or figure."""

from collections.abc import Hashable, Mapping, Sequence
from operator import itemgetter
from typing import Any

from fedsift.core.errors import InputError, nearest
from fedsift.sweeps.cells import Cell, Condition, SweepLayout, format_setting, point_name


class Method:
    """A row of a table, or a line of a figure.

    Attributes:
        variant: The variant's name. Without one, it is empty or the name of the strategy.
        point: The values of the grid that set it apart from the variant's other methods.
        position: Its place among all methods, chosen or not. It decides its colour and marker.
        conditions: The conditions under which it runs.
    """

    def __init__(self, variant: str, point: dict[str, Any], position: int) -> None:
        self.variant = variant
        self.point = point
        self.position = position
        self.conditions: list[Condition] = []
        self._cells: dict[Hashable, list[Cell]] = {}
        self._key_sets: set[tuple[str, ...]] = set()

    @property
    def name(self) -> str:
        """The name by which a sweep file refers to it, as in ``clex, p=0.5``."""
        return ", ".join(filter(None, [self.variant, point_name(self.point)]))

    def add(self, cell: Cell, condition: Condition) -> None:
        """Record one of its cells."""
        cells = self._cells.setdefault(_hashable(condition), [])
        if not cells:
            self.conditions.append(condition)
            self._key_sets.add(tuple(condition))
        cells.append(cell)

    def cells_under(self, condition: Condition) -> list[Cell]:
        """Return a cell for each seed. A key that the method's grid lacks may have any value."""
        for keys in self._key_sets:
            part = {key: condition.get(key) for key in keys}
            if _hashable(part) in self._cells:
                return self._cells[_hashable(part)]
        return []

    def cells(self) -> list[Cell]:
        """Return its cells under all conditions."""
        return [cell for cells in self._cells.values() for cell in cells]


class Selection:
    """The methods and the conditions that a table or a figure shows.

    Args:
        layout: The sweep.
        methods: The names of methods or variants, in the order wanted. Empty means all.
        conditions: The values wanted, by key. An empty list means all of a key's values. A key
            that would tell methods apart, such as ``trainer.alpha``, then makes conditions.

    Attributes:
        methods: The chosen methods.
        baseline: The method that others are compared with, whether or not it is chosen.
        conditions: The chosen conditions, each with the wanted keys first.
        shared: The keys that have one value in all those conditions, with that value.

    Raises:
        InputError: The sweep has no such method, key or value.
    """

    def __init__(
        self,
        layout: SweepLayout,
        methods: Sequence[str] = (),
        conditions: Mapping[str, list[Any]] | None = None,
    ) -> None:
        wanted = _wanted_values(layout, conditions or {})
        all_methods = _group_into_methods(layout.cells, moved_keys=list(wanted))
        self.methods = _choose_methods(all_methods, methods)
        self.baseline = next(
            method
            for method in all_methods
            if any(cell.method == layout.baseline for cell in method.cells())
        )
        self.conditions = _choose_conditions(self.methods, wanted)
        first, *others = self.conditions
        self.shared = {
            key: value
            for key, value in first.items()
            if all(key in other and other[key] == value for other in others)
        }

    def groups(self, keys: list[str]) -> list[tuple[Condition, list[Condition]]]:
        """Group the conditions that differ only in these keys.

        Returns:
            For each group, the values that set it apart from the other groups, and its conditions.
            Where a key's values are numbers, the conditions are sorted by them.
        """
        groups: dict[str, tuple[Condition, list[Condition]]] = {}
        for condition in self.conditions:
            distinctive = self.distinctive(condition)
            shared = {key: value for key, value in distinctive.items() if key not in keys}
            _, members = groups.setdefault(repr(shared), (shared, []))
            members.append(condition)
        for _, conditions in groups.values():
            for key in keys:
                if are_numbers([condition.get(key) for condition in conditions]):
                    conditions.sort(key=itemgetter(key))
        return list(groups.values())

    def distinctive(self, condition: Condition) -> Condition:
        """Return the part of a condition that sets it apart from the others."""
        return {key: value for key, value in condition.items() if key not in self.shared}


def are_numbers(values: list[Any]) -> bool:
    """Say whether all of a key's values are numbers. True and false are not."""
    return all(type(value) in (int, float) for value in values)


def condition_keys(layout: SweepLayout) -> dict[str, list[Any]]:
    """Return the values of each key that can make conditions, in the sweep's order."""
    values: dict[str, list[Any]] = {}
    for cell in layout.cells:
        for key, value in (cell.condition | cell.point).items():
            if value not in values.setdefault(key, []):
                values[key].append(value)
    return values


def _hashable(condition: Condition) -> Hashable:
    return frozenset(
        (key, repr(value) if isinstance(value, list | dict) else value)
        for key, value in condition.items()
    )


def _wanted_values(
    layout: SweepLayout, conditions: Mapping[str, list[Any]]
) -> dict[str, list[Any]]:
    available = condition_keys(layout)
    for key, values in conditions.items():
        if key not in available:
            hint = nearest(key, available) if available else "It has no grid and no cases."
            raise InputError(f"the sweep does not vary {key!r}. {hint}")
        for value in values:
            if value not in available[key]:
                hint = nearest(format_setting(value), map(format_setting, available[key]))
                raise InputError(f"{key} is never {value!r}. {hint}")
    return {key: values or available[key] for key, values in conditions.items()}


def _group_into_methods(cells: list[Cell], moved_keys: list[str]) -> list[Method]:
    """Group the cells by method. The ``moved_keys`` count as part of a cell's condition instead."""
    methods: dict[str, Method] = {}
    for cell in cells:
        variant = cell.variant if cell.point else cell.method
        point = {key: value for key, value in cell.point.items() if key not in moved_keys}
        method = Method(variant, point, position=len(methods))
        values = cell.condition | cell.point
        condition = {key: values[key] for key in moved_keys if key in values} | cell.condition
        methods.setdefault(method.name, method).add(cell, condition)
    return list(methods.values())


def _choose_methods(methods: list[Method], names: Sequence[str]) -> list[Method]:
    chosen: dict[str, Method] = {}
    for name in names:
        matches = [method for method in methods if name in (method.name, method.variant)]
        if not matches:
            hint = nearest(name, [method.name for method in methods])
            raise InputError(f"no method is called {name!r}. {hint}")
        chosen |= {method.name: method for method in matches}
    return list(chosen.values()) or methods


def _choose_conditions(methods: list[Method], wanted: dict[str, list[Any]]) -> list[Condition]:
    """Return the methods' conditions that are wanted, sorted by the wanted keys and values."""
    candidates: dict[Hashable, Condition] = {}
    for method in methods:
        for condition in method.conditions:
            if all(condition[key] in wanted[key] for key in wanted if key in condition):
                candidates.setdefault(_hashable(condition), condition)
    if not candidates:
        raise InputError("none of these methods runs under these conditions.")

    # A method whose grid lacks a key needs no column of its own, as it fits the others' columns.
    key_sets = {frozenset(condition) for condition in candidates.values()}
    covered = {
        _hashable({key: condition[key] for key in keys})
        for condition in candidates.values()
        for keys in key_sets
        if keys < condition.keys()
    }
    conditions = [condition for key, condition in candidates.items() if key not in covered]

    def rank(condition: Condition) -> list[int]:
        return [wanted[key].index(condition[key]) if key in condition else -1 for key in wanted]

    return sorted(conditions, key=rank)
