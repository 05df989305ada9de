"""Folds the rows that repeated layers leave in a table into one row each."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from .layout import Row, Table

_Item = TypeVar("_Item")
# The numbers that tell `layers.0.keys` from `layers.1.keys`, `cache[0]` from `cache[1]`, and `add` from `add_7`.
_SERIAL = re.compile(r"(?<=[A-Za-z\]])(?:[._]\d+\b|\[\d+\])+|(?<=step )\d+")


def groups_of(items: Iterable[_Item], key: Callable[[_Item], object]) -> list[list[_Item]]:
    """The items with equal keys together, in the order of each group's first."""
    groups: dict[object, list[_Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def numbers(steps: Sequence[object]) -> str:
    return ", ".join(map(str, steps if len(steps) <= 2 else [*steps[:2], "..."]))


def repeats_in(table: Table) -> dict[int, int]:
    """The place of each row that is the first of its kind, and how many of that kind there are."""
    return {places[0]: len(places) for places in _alike(table)}


def folded(table: Table) -> Table:
    """The table with one row for all that are alike, and a column that counts them."""

    def merged(rows: Sequence[Row]) -> Row:
        columns = (list(dict.fromkeys(column)) for column in zip(*(row.cells for row in rows)))
        first, *rest = (_cell(name, cells) for name, cells in zip(table.header, columns))
        return rows[0]._replace(cells=(first, f"{len(rows)}x" * (len(rows) > 1), *rest))

    groups = [[table.rows[place] for place in places] for places in _alike(table)]
    if len(groups) == len(table.rows):
        return table
    return Table(table.title, (table.header[0], "times", *table.header[1:]), list(map(merged, groups)))


def _alike(table: Table) -> list[list[int]]:
    """The places of the rows, grouped by what is left of each without its step and its serial numbers."""

    def likeness(place: int) -> object:
        cells, sources, _ = table.rows[place]
        return *sources, *(_SERIAL.sub("", cell) for name, cell in zip(table.header, cells) if name != "step")

    return groups_of(range(len(table.rows)), likeness)


def _cell(column: str, cells: Sequence[str]) -> str:
    return numbers(cells) if column == "step" else cells[0] + ", ..." * (column == "tensor" and len(cells) > 1)
