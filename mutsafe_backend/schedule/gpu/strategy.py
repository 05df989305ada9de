"""The ways in which a program can go through its elements. Each has a schedule of its own."""

from __future__ import annotations

import enum

from .blocks import Blocks, has_room_to_read_ahead, lanes
from .nest import Nest

SHORT_LOOP = 256  # A sum of so many terms, one after the other, does not drift.
_LONG_TENSOR = 1 << 16  # Elements from which the width of accesses matters more than the launch.


class Strategy(enum.Enum):
    """How a program covers its columns."""

    PERSISTENT = enum.auto()  # Its columns are one block, so each element is loaded once.
    RAGGED = enum.auto()  # The same, with a mask only in the last program, since that mask forbids wide accesses.
    READ_AHEAD = enum.auto()  # The same, and the next rows of a run are on their way while these are reduced.
    SHORT = enum.auto()  # A loop over the columns for each pass of reductions, and one for the statements.
    LONG = enum.auto()  # The same, with compensated sums.

    @property
    def is_persistent(self) -> bool:
        return self not in (Strategy.SHORT, Strategy.LONG)

    @staticmethod
    def of(nest: Nest, rows: int, columns: int, blocks: Blocks) -> Strategy:
        """The strategy for a call's sizes. It ignores the blocks' height, so the interpreter gets the GPU's."""
        if nest.is_flat:
            return Strategy.RAGGED if rows >= _LONG_TENSOR and rows % lanes(nest) else Strategy.PERSISTENT
        if nest.tiled:
            return Strategy.PERSISTENT
        if columns > blocks.columns:
            return Strategy.SHORT if columns <= SHORT_LOOP * blocks.columns else Strategy.LONG
        return Strategy.READ_AHEAD if nest.run and has_room_to_read_ahead(nest, blocks.columns) else Strategy.PERSISTENT
