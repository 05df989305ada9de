"""Hash-consing: equal terms are one object, so comparing and hashing a term costs nothing."""

import threading
from collections.abc import Hashable
from typing import Any
from weakref import WeakValueDictionary

_LIVE: WeakValueDictionary[Hashable, Any] = WeakValueDictionary()
_LOCK = threading.Lock()


class Interned(type):
    """Metaclass of immutable terms that are built from positional fields."""

    def __call__(cls, *fields: Any) -> Any:
        # 0.0 == -0.0 and nan != nan, so floats are told apart by their spelling.
        key = (cls, fields[0].hex(), *fields[1:]) if type(fields[0]) is float else (cls, *fields)
        term = _LIVE.get(key)
        if term is None:
            term = super().__call__(*fields)
            with _LOCK:
                term = _LIVE.setdefault(key, term)
        return term
