"""A generated program, as Python source."""

import itertools
import linecache
import re
import textwrap
from dataclasses import dataclass
from pathlib import Path

from . import prelude

_serial_numbers = itertools.count()


@dataclass(frozen=True)
class Call:
    """How to build the arguments of one call."""

    buffers: tuple[tuple[str, str], ...]  # The name and expression of each tensor that owns a storage.
    arguments: tuple[tuple[str, str], ...]
    overwritten: tuple[str, ...] = ()  # The arguments that the caller writes between forward and backward.

    def source(self, function_name, parameters):
        needed, lines = set(parameters), []
        for name, expression in reversed((*self.buffers, *self.arguments)):
            if name in needed:
                needed.update(_words(expression))
                lines.insert(0, f"{name} = {expression}")
        buffers = [name for name, _ in self.buffers if name in needed]
        overwritten = ", ".join(name for name in self.overwritten if name in parameters)
        lines.append(f"return {_dictionary(parameters)}, {_dictionary(buffers)}, [{overwritten}]")
        return _function(function_name, [], lines)


@dataclass(frozen=True)
class Program:
    statements: tuple[str, ...]
    results: tuple[str, ...]
    calls: tuple[Call, ...]
    dynamic: bool
    training: bool
    tolerance: float
    device: str = "cpu"
    order: int = 1  # Of the derivatives that are compared.

    def source(self):
        """The function `f`, and `calls`, the functions that build its arguments."""
        body = [*self.statements, f"return [{', '.join(self.results)}]"]
        mentioned = _words("\n".join(body))
        parameters = [name for name, _ in self.calls[0].arguments if name in mentioned]
        calls = {f"call_{number}": call for number, call in enumerate(self.calls, 1)}
        functions = [_function("f", parameters, body), *(call.source(name, parameters) for name, call in calls.items())]
        return "\n\n".join([*functions, f"calls = [{', '.join(calls)}]\n"])

    def load(self):
        source, filename = self.source(), f"generated_{next(_serial_numbers)}.py"
        # Registered, so that warnings and errors can quote the program's lines.
        linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
        namespace = dict(vars(prelude))
        exec(compile(source, filename, "exec"), namespace)
        return namespace["f"], namespace["calls"]

    def script(self, backend, options):
        """A file that repeats the comparison, and needs nothing but torch and the backend."""
        source = self.source()
        _, *definitions = Path(prelude.__file__).read_text("utf-8").split("\n\n\n")
        operators = {name for name in vars(prelude) if name.endswith("_") and not name.startswith("_")}
        unused = [name for name in operators if f"{name}(" not in source]
        needed = [text.rstrip() for text in definitions if not any(name in text for name in unused)]
        check = (
            f"compiled = torch.compile(f, backend={backend!r}, dynamic={self.dynamic or None}, options={options})\n"
            "for call in calls:\n"
            f"    expected, actual = (observe(each, call, order={self.order}) for each in (f, compiled))\n"
            f"    compare(expected, actual, tolerance={self.tolerance:.2g})\n"
        )
        placement = "" if self.device == "cpu" else f"\n\ntorch.set_default_device({self.device!r})"
        return "\n\n\n".join(["import torch" + placement, *needed, source + check])

    def __repr__(self):
        return f"# dynamic={self.dynamic}\n{self.source()}"


def _function(name, parameters, lines):
    return f"def {name}({', '.join(parameters)}):\n" + textwrap.indent("\n".join(lines), "    ") + "\n"


def _words(text):
    return set(re.findall(r"\w+", text))


def _dictionary(names):
    return f"dict({', '.join(f'{name}={name}' for name in names)})"
