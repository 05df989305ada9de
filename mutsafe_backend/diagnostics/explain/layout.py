"""Tables, which the printed report and the HTML page share."""

from typing import NamedTuple

_WIDEST = 48  # One longer cell does not widen its whole column.


class Row(NamedTuple):
    cells: tuple[str, ...]
    sources: list[str]
    note: str = ""  # A line of its own under the cells.


class Table(NamedTuple):
    title: str
    header: tuple[str, ...]
    rows: list[Row]


def aligned(table: Table, indent: str) -> list[str]:
    """The header and the rows as lines of text."""
    rows = [Row(table.header, []), *table.rows] if table.rows else []
    widths = [min(max(map(len, column)), _WIDEST) for column in zip(*(row.cells for row in rows))]
    lines = []
    for row in rows:
        lines.append(indent + "  ".join(cell.ljust(width) for cell, width in zip(row.cells, widths)).rstrip())
        lines += [f"{indent}    {row.note}"] * bool(row.note)
    return lines
