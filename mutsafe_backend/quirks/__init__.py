"""Where torch's tracing differs from eager, by operator, and what the stages do about it. Start at `table.py`."""

from .lookup import eager_refuses_types, entries, find, returns_new_tensors
from .quirk import Remedy

__all__ = ["Remedy", "eager_refuses_types", "entries", "find", "returns_new_tensors"]
