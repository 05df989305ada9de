"""Picks some of a call's arguments, quickly enough to do so on every call."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

Picker = Callable[[Sequence[Any]], Sequence[Any]]


def picker(positions: Sequence[int]) -> Picker:
    """A function like `itemgetter(*positions)`, which gives a sequence however few the positions are."""
    if len(positions) > 1:
        return itemgetter(*positions)
    return itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))
