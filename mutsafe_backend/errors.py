"""The errors and the warning that mutsafe raises."""

import warnings


class MutsafeError(RuntimeError):
    """The base class of all of mutsafe's errors."""

    def __str__(self) -> str:
        return f"{type(self).__name__}: {super().__str__()}"

    def __format__(self, spec: str) -> str:
        # Dynamo quotes a backend's error as f"{type(error).__name__}: {error}", which would repeat the name.
        return format(super().__str__(), spec)


class OptionError(MutsafeError, ValueError):
    """Raised when an option or a mode is unknown, or an option has a value that it does not take."""


class UnsupportedError(MutsafeError):
    """Raised when a graph would run uncompiled, which `strict` forbids."""


class MutationError(MutsafeError):
    """Raised when a graph holds a write where it must be pure, or has lost an update of an input."""


class DecompositionError(MutsafeError):
    """Raised when a decomposition raises, writes an argument, or returns what its operator would not."""


class PlanError(MutsafeError):
    """Raised when the checker rejects a memory plan."""


class ToolchainError(MutsafeError):
    """Raised when the C compiler or Triton is missing, or fails on a kernel."""


class MismatchError(MutsafeError):
    """Raised under `verify` when a compiled graph does not do what eager does."""


class WrongFakeKernel(MutsafeError):
    """Raised when a tensor does not have the shape, type or device that it was traced with."""


class MutsafeWarning(UserWarning):
    """Warns that the result is right, but was not reached as asked, as when a graph runs uncompiled."""


def warn(message: str) -> None:
    warnings.warn(f"mutsafe: {message}", MutsafeWarning, stacklevel=2)
