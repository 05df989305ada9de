"""The user's function and arguments, in the form in which `audit` and `explain` repeat the call."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ...errors import OptionError
from ...options import parse_options

Wrapper = Callable[[Callable[..., Any]], Callable[..., Any]]

# Keywords of `torch.compile` that would be taken for the names of options.
_NO_KEYWORDS = {
    "options": "give each option as a keyword of its own, as in `strict=True`",
    "mode": "give the options that the mode sets, which are `autotune` and `cudagraphs`",
    "backend": "only `audit` takes a backend",
}


class UserCall:
    """A call whose arguments, and the function itself, are named `inputs` that the sandbox can copy."""

    def __init__(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.name = getattr(function, "__name__", type(function).__name__)
        self._keywords = list(kwargs)
        # The function is one of the inputs, since its state has to be copied with them.
        self.inputs: dict[str, Any] = {}
        for name, value in (*zip(_parameter_names(function, len(args)), args), *kwargs.items(), (self.name, function)):
            self.inputs[name + "'" * (name in self.inputs)] = value

    def through(self, wrap: Wrapper) -> Callable[..., Any]:
        """Returns a function that takes the values of `inputs`, or copies, and makes the call on `wrap(function)`."""

        def call(*values: Any) -> Any:
            positional = len(values) - len(self._keywords) - 1
            return wrap(values[-1])(*values[:positional], **dict(zip(self._keywords, values[positional:])))

        return call


@dataclass(frozen=True)
class Compiler:
    """`torch.compile` with these arguments."""

    backend: str | Callable[..., Any]
    dynamic: bool | None
    fullgraph: bool
    options: dict[str, Any]

    def __post_init__(self) -> None:
        if not isinstance(self.dynamic, bool | None):
            raise OptionError(f"`dynamic` takes True, False or None, not {self.dynamic!r}")
        if not isinstance(self.fullgraph, bool):
            raise OptionError(f"`fullgraph` takes True or False, not {self.fullgraph!r}")
        if self.backend == "mutsafe":
            for name in self.options.keys() & _NO_KEYWORDS:
                raise OptionError(f"unknown option {name!r}; {_NO_KEYWORDS[name]}")
            parse_options(None, self.options)

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return torch.compile(
            function, backend=self.backend, dynamic=self.dynamic, fullgraph=self.fullgraph, options=self.options or None
        )


def eagerly(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a function so that any compiled function that it calls runs on Dynamo's `eager` backend.

    The stance `force_eager` would do the same, but breaks `torch.cond`.
    """

    def call(*args: Any, **kwargs: Any) -> Any:
        with torch.compiler.set_stance(force_backend="eager"):
            return function(*args, **kwargs)

    return call


def require_callable(function: Any, user: str) -> None:
    if not callable(function):
        raise TypeError(f"{user} takes a function or a module, not a {type(function).__name__}; use {user}(fn)(*args)")


@contextlib.contextmanager
def fresh_dynamo() -> Iterator[None]:
    """Resets Dynamo before and after the block.

    Otherwise an earlier graph would be reused unseen, and the block's graphs would count towards the recompile limit.
    """
    torch.compiler.reset()
    try:
        yield
    finally:
        torch.compiler.reset()


def _parameter_names(function: Callable[..., Any], count: int) -> list[str]:
    try:
        parameters = inspect.signature(function.forward if isinstance(function, torch.nn.Module) else function)
    except (TypeError, ValueError):  # Torch's own functions have no signature.
        parameters = inspect.Signature()
    names = [each.name for each in parameters.parameters.values() if each.kind < each.VAR_POSITIONAL]
    return [names[place] if place < len(names) else f"args[{place}]" for place in range(count)]
