"""The text of a C function's body, and which expressions have a variable at each point of it."""

import contextlib
import itertools
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence

from ...ir.expr import TRUE, Const, Expr, Load, Negative, Op, Position, Reduce
from ...ir.index import Atom, Index, Lookup, Var, leaves_of
from ...ir.kernel import Kernel
from ...ir.statements import Check, Partial, Statement, Store, Update, roots_of
from ...ir.traversal import postorder
from ...ir.values import Value
from .operations import (
    INDEX,
    MEMORY_TYPE,
    REGISTER_TYPE,
    declaration,
    from_memory,
    literal,
    operation,
    rounded,
    to_memory,
)


class Body:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.lines: list[str] = []
        self.declarations: dict[str, None] = {}  # What has to stand before the function.
        self.known: ChainMap[Expr, str] = ChainMap()
        self._depth = 1
        self._numbers = itertools.count()
        self._pointers = {value: f"p{number}" for number, value in enumerate(kernel.values)}
        self._symbols: dict[Atom, str] = {symbol: f"n{number}" for number, symbol in enumerate(kernel.symbols)}
        self._read_arguments()

    def _read_arguments(self) -> None:
        slots = itertools.count()
        for value, name in self._pointers.items():
            kind = MEMORY_TYPE.get(value.dtype, "void")  # Complex numbers are only ever seen through real views.
            self.line(f"{kind} *{name} = ({kind} *)arguments[{next(slots)}];")
        for name in self._symbols.values():
            self.line(f"i64 {name} = arguments[{next(slots)}];")
        for scalar in self.kernel.scalars:
            word = f"arguments[{next(slots)}]"
            self._bind(scalar, f"BITS(i64, f64, {word})" if scalar.dtype.is_floating_point else word)

    def line(self, text: str) -> None:
        self.lines.append("  " * self._depth + text)

    def declare(self, text: str) -> None:
        self.declarations[text] = None

    def name(self, prefix: str) -> str:
        return f"{prefix}{next(self._numbers)}"

    @contextlib.contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(f"{header} {{".lstrip())
        self._depth += 1
        self.known = self.known.new_child()
        yield
        self.known = self.known.parents
        self._depth -= 1
        self.line("}")

    @contextlib.contextmanager
    def assuming(self, spellings: Mapping[Expr, str]) -> Iterator[None]:
        """A scope in which these expressions need no computing."""
        with self.block(""):
            self.known.update(spellings)
            yield

    def index(self, index: Index) -> str:
        def spelled(leaf: Atom) -> str:
            if isinstance(leaf, Lookup):
                source = self.known[leaf.source]
                return f"((u64){source} < (u64)({self.index(leaf.extent)}) ? {source} : 0)"
            return self._symbols.get(leaf) or str(leaf)

        return INDEX.format(index, {leaf: spelled(leaf) for leaf in leaves_of(index)})

    def evaluate(self, roots: Iterable[Expr]) -> None:
        for node in list(postorder(roots, self.known)):
            self._compute(node)

    def hoist(self, roots: Iterable[Expr], bound: Iterable[Var]) -> None:
        """Evaluate now whatever part of `roots` depends on the loops in `bound` alone."""
        loops = frozenset(bound)
        for node in list(postorder(roots, self.known)):
            if node.loops <= loops and not isinstance(node, Reduce) and all(c in self.known for c in node.children):
                self._compute(node)

    def _compute(self, node: Expr) -> None:
        match node:
            case Const():
                self.known[node] = literal(node)
            case Position(index):
                self._bind(node, self.index(index))
            case Negative(index):
                self._bind(node, f"{self.index(index)} < 0")
            case Load(value, address, mask, dtype):
                element = self.element(value, address, node)
                self._bind(
                    node, from_memory(element if mask is TRUE else f"({self.known[mask]} ? {element} : 0)", dtype)
                )
            case Op():
                if prototype := declaration(node):
                    self.declare(prototype)
                self._bind(node, operation(node, [self.known[arg] for arg in node.args]))
            case _:
                raise AssertionError(f"{node} is used before its loop has run")

    def _bind(self, node: Expr, text: str) -> None:
        self.known[node] = self.name("v")
        self.line(f"{REGISTER_TYPE[node.dtype]} {self.known[node]} = {text};")

    def element(self, value: Value, address: Index, content: Expr) -> str:
        pointer = self._pointers[value]
        pointer = pointer if content.dtype == value.dtype else f"(({MEMORY_TYPE[content.dtype]} *){pointer})"
        return f"{pointer}[{self.index(address)}]"

    def execute(self, statements: Sequence[Statement]) -> None:
        self.evaluate(roots_of(statements))
        for statement in statements:
            if isinstance(statement, Check):
                self.line(f"failed |= ({self.known[statement.body]} ^ 1) << {self.kernel.checks.index(statement)};")
            elif isinstance(statement, Store):
                self._store(statement)

    def _store(self, store: Store) -> None:
        dtype, text = store.body.dtype, self.known[store.body]
        target = self.element(store.result, store.address + partial_offset(store), store.body)
        if isinstance(store, Update | Partial) and store.combiner:
            old = self.name("v")
            self.line(f"{REGISTER_TYPE[dtype]} {old} = {from_memory(target, dtype)};")
            text = rounded(f"{store.combiner}({old}, {text})", dtype)
        condition = f"if ({self.known[store.mask]}) " if isinstance(store, Update) and store.mask is not TRUE else ""
        self.line(f"{condition}{target} = {to_memory(text, dtype)};")


def partial_offset(store: Store) -> Index:
    """Where the current run of rows keeps its partial results."""
    if not isinstance(store, Partial):
        return 0
    return Var("run", store.result.layout.sizes[0]) * store.result.layout.strides[0]
