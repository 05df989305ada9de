"""A torch.compile backend that gives eager's results on code that mutates and aliases tensors.

Installing the package registers `backend="mutsafe"`; nothing needs importing.
"""

import contextlib
import importlib
from typing import TYPE_CHECKING, Any

from .errors import (
    DecompositionError,
    MismatchError,
    MutationError,
    MutsafeError,
    MutsafeWarning,
    OptionError,
    PlanError,
    ToolchainError,
    UnsupportedError,
)

if TYPE_CHECKING:
    from .diagnostics.audit import audit
    from .diagnostics.explain.report import explain

__version__ = "0.2.0"

__all__ = [
    "DecompositionError",
    "MismatchError",
    "MutationError",
    "MutsafeError",
    "MutsafeWarning",
    "OptionError",
    "PlanError",
    "ToolchainError",
    "UnsupportedError",
    "__version__",
    "audit",
    "explain",
]


# Python reads no `.pth` file in a directory that is only on PYTHONPATH, as after `pip install --target`.
with contextlib.suppress(ImportError):
    importlib.import_module("_mutsafe_startup").register()


def __getattr__(name: str) -> Any:
    """Imports `audit` and `explain` lazily, since they need Dynamo, which takes seconds to import."""
    if module := {"audit": ".diagnostics.audit", "explain": ".diagnostics.explain.report"}.get(name):
        return getattr(importlib.import_module(module, __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
