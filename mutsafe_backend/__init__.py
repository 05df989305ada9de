"""A torch.compile backend that gives eager's results on code that mutates and aliases tensors.

Installing the package registers `backend="mutsafe"`; nothing needs importing.
"""

from .errors import (
    DecompositionError,
    MutationError,
    MutsafeError,
    MutsafeWarning,
    OptionError,
    PlanError,
    ToolchainError,
    UnsupportedError,
)

__version__ = "0.1.0"

__all__ = [
    "DecompositionError",
    "MutationError",
    "MutsafeError",
    "MutsafeWarning",
    "OptionError",
    "PlanError",
    "ToolchainError",
    "UnsupportedError",
    "__version__",
]
