"""Hash-consing: equal terms are one object, so comparing and hashing a term costs nothing."""

import copyreg
import dataclasses
import threading
from collections.abc import Hashable
from typing import Any
from weakref import WeakValueDictionary

_LIVE: WeakValueDictionary[Hashable, Any] = WeakValueDictionary()
_LOCK = threading.Lock()


class Interned(type):
    """Metaclass of immutable terms that are built from positional fields."""

    def __init__(cls, *definition: Any) -> None:
        super().__init__(*definition)
        copyreg.pickle(cls, _construction)

    def __call__(cls, *fields: Any) -> Any:
        # 0.0 == -0.0 and nan != nan, so floats are told apart by their spelling.
        key = (cls, fields[0].hex(), *fields[1:]) if type(fields[0]) is float else (cls, *fields)
        term = _LIVE.get(key)
        if term is None:
            term = super().__call__(*fields)
            with _LOCK:
                term = _LIVE.setdefault(key, term)
        return term


def _construction(term: Any) -> tuple[type, tuple[Any, ...]]:
    """The call that builds a term. Unpickling repeats it, so the term comes back interned."""
    return type(term), tuple(getattr(term, field.name) for field in dataclasses.fields(term))
