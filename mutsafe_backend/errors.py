"""The errors and the warning that mutsafe raises."""

import warnings


class MutsafeError(RuntimeError):
    """Base of every error of mutsafe's own."""

    def __str__(self) -> str:
        # Dynamo re-raises compile errors under its own type, so the name has to travel in the text.
        return f"{type(self).__name__}: {super().__str__()}"


class OptionError(MutsafeError, ValueError):
    """An unknown option or mode, or a value that an option does not take."""


class UnsupportedError(MutsafeError):
    """Under `strict`, a graph that would otherwise run uncompiled."""


class MutationError(MutsafeError):
    """A graph holds a write where it must be pure, or has lost an update of an input."""


class DecompositionError(MutsafeError):
    """A decomposition cannot stand in for its operator."""


class PlanError(MutsafeError):
    """The checker rejected a memory plan."""


class ToolchainError(MutsafeError):
    """The C compiler or Triton is missing, or failed on a kernel."""


class MismatchError(MutsafeError):
    """Under `verify`, a compiled graph does not do what eager does."""


class WrongFakeKernel(MutsafeError):
    """A tensor does not have the shape, type or device that it was traced with."""


class MutsafeWarning(UserWarning):
    """Something gives the right result, but not in the way that was asked for."""


def warn(message: str) -> None:
    warnings.warn(f"mutsafe: {message}", MutsafeWarning, stacklevel=2)
