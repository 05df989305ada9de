"""The errors and the warning that mutsafe raises."""

import warnings


class MutsafeError(RuntimeError):
    """The base class of all of mutsafe's errors."""

    def __str__(self) -> str:
        # Dynamo re-raises compile errors under its own type, so the name has to travel in the text.
        return f"{type(self).__name__}: {super().__str__()}"


class OptionError(MutsafeError, ValueError):
    """An option or a mode is unknown, or an option has a value that it does not take."""


class UnsupportedError(MutsafeError):
    """A graph would run uncompiled, which `strict` forbids."""


class MutationError(MutsafeError):
    """A graph holds a write where it must be pure, or has lost an update of an input."""


class DecompositionError(MutsafeError):
    """A decomposition raises, writes an argument, or returns what its operator would not."""


class PlanError(MutsafeError):
    """The checker rejected a memory plan."""


class ToolchainError(MutsafeError):
    """The C compiler or Triton is missing, or failed on a kernel."""


class MismatchError(MutsafeError):
    """Under `verify`, a compiled graph does not do what eager does."""


class WrongFakeKernel(MutsafeError):
    """A tensor does not have the shape, type or device that it was traced with."""


class MutsafeWarning(UserWarning):
    """The result is right, but was not reached as asked, as when a graph runs uncompiled."""


def warn(message: str) -> None:
    warnings.warn(f"mutsafe: {message}", MutsafeWarning, stacklevel=2)
