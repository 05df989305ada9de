"""What printing the loop IR takes in any language: lines, scopes, and a name for each computed expression."""

import abc
import contextlib
import itertools
from collections import ChainMap, defaultdict
from collections.abc import Iterable, Iterator

from ..ir.expr import Expr
from ..ir.loops import Compound, Instruction, Local, Read, assigned_in
from ..ir.traversal import postorder


class Printer(abc.ABC):
    """Prints instructions as they stand. Names are given by number, so that equal schedules have equal text."""

    indent: str

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.names: ChainMap[object, str] = ChainMap()
        self._depth = 1
        self._numbers = itertools.count()
        self._locals: dict[Local, str] = {}
        self._sources: dict[Expr, set[Local]] = {}  # The locals that a named expression was computed from.
        self._readers: defaultdict[Local, list[Expr]] = defaultdict(list)

    @abc.abstractmethod
    def instruction(self, node: Instruction) -> None:
        """Prints an instruction whose own expressions have names."""

    @abc.abstractmethod
    def expression(self, node: Expr) -> str:
        """Prints what computes an expression whose children have names, and returns its name."""

    def body(self, instructions: Iterable[Instruction]) -> None:
        for node in instructions:
            self.evaluate(node)
            if isinstance(node, Compound):
                self._forget(assigned_in(node.body))
            self.instruction(node)
            self._forget(node.assigned())

    def evaluate(self, instruction: Instruction) -> None:
        for node in list(postorder(instruction.roots(), self.names)):
            self.names[node] = self.expression(node)
            sources = {node.local} if isinstance(node, Read) else set()
            if sources := sources.union(*(self._sources.get(child, ()) for child in node.children)):
                self._sources[node] = sources
                for local in sources:
                    self._readers[local].append(node)

    def _forget(self, changed: Iterable[Local]) -> None:
        for node in itertools.chain.from_iterable(self._readers.pop(local, ()) for local in changed):
            for scope in self.names.maps:
                scope.pop(node, None)

    def line(self, text: str) -> None:
        self.lines.append(self.indent * self._depth + text)

    def fresh(self, prefix: str) -> str:
        return f"{prefix}{next(self._numbers)}"

    def local(self, local: Local) -> str:
        if local not in self._locals:
            self._locals[local] = self.fresh(local.name.rstrip("0123456789"))
        return self._locals[local]

    @contextlib.contextmanager
    def scope(self, header: str | None = None, footer: str | None = None) -> Iterator[None]:
        """Forgets afterwards what is computed inside. A `header` begins an indented block."""
        if header:
            self.line(header)
        self._depth += bool(header)
        self.names = self.names.new_child()
        yield
        self.names = self.names.parents
        self._depth -= bool(header)
        if footer:
            self.line(footer)
