"""A schedule as the body of a C function."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from ...ir.arithmetic import floordiv
from ...ir.expr import TRUE, Const, Expr, Load, Negative, Op, Position, Scalar, identity
from ...ir.index import Atom, Index, Lookup, Symbol, Var, stride_along
from ...ir.loops import (
    Assert,
    Assign,
    Bind,
    Declare,
    Epilogue,
    Fold,
    If,
    Instruction,
    Kind,
    Let,
    Local,
    Loop,
    Multiply,
    Perform,
    Read,
    Schedule,
    Transpose,
    walk,
)
from ...ir.statements import Statement, Store, Update
from ...ir.values import Value
from ..printer import Printer
from .operations import (
    ELEMENT_NAME,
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


class MicroKernel(NamedTuple):
    """A function of products.h, for operands of one type. A kernel takes its address as an argument."""

    family: Literal["dots", "outers"]
    element: str

    @property
    def name(self) -> str:
        return f"{self.family}_{self.element}"

    def source(self) -> str:
        return "\n".join((header("prelude.h"), header("products.h"), f"{self.family.upper()}({self.element})"))


Parameter = Value | Symbol | Scalar | MicroKernel


@dataclass(frozen=True)
class Function:
    """A C function but for its name. It takes a word for each of `parameters`."""

    body: str
    declarations: tuple[str, ...]  # What has to stand before it.
    parameters: tuple[Parameter, ...]

    def text(self, name: str) -> str:
        return f"int {name}(const i64 *arguments, i64 begin, i64 end, void **kept) {{\n{self.body}\n}}\n"


@functools.cache
def header(name: str) -> str:
    return Path(__file__).with_name(name).read_text("utf-8")


def print_function(schedule: Schedule) -> Function:
    kernel = schedule.kernel
    symbols = dict.fromkeys((*kernel.symbols, *schedule.integers))
    called = dict.fromkeys(_micro_kernel(node) for node in walk(schedule.body) if isinstance(node, Multiply))
    parameters: tuple[Parameter, ...] = (*kernel.values, *symbols, *kernel.scalars, *called)
    printer = _CPrinter()
    for number, parameter in enumerate(parameters):
        printer.parameter(number, parameter)
    printer.line("int failed = 0;")
    scratch = [node.local for node in schedule.body if isinstance(node, Declare) and node.local.on_heap]
    body = [node for node in schedule.body if not (isinstance(node, Declare) and node.local.on_heap)]
    if scratch:
        printer.allocate(scratch)
    if body and isinstance(epilogue := body[-1], Epilogue):
        with printer.scope("if (!*kept) {", "}"):  # The driver calls again if memory is left in `kept`.
            printer.body(body[:-1])
            printer.line("return *kept = heap, failed;")
        body = list(epilogue.body)
    printer.body(body)
    if scratch:
        printer.line("__builtin_free(heap);")
    printer.line("return failed;")
    return Function("\n".join(printer.lines), tuple(printer.declarations), parameters)


def _micro_kernel(node: Multiply) -> MicroKernel:
    return MicroKernel("outers" if node.adds else "dots", ELEMENT_NAME[node.right.corner.dtype])


class _CPrinter(Printer):
    indent = "  "

    def __init__(self) -> None:
        super().__init__()
        self.declarations: dict[str, None] = {}
        self._loops: list[Var] = []

    def parameter(self, number: int, parameter: Parameter) -> None:
        word = f"arguments[{number}]"
        if isinstance(parameter, Value):
            kind = MEMORY_TYPE.get(parameter.dtype, "void")  # Complex numbers are only ever seen through real views.
            self.names[parameter] = self._define(f"{kind} *", f"({kind} *){word}", "p")
        elif isinstance(parameter, MicroKernel):
            self.line(f"{parameter.family} *{parameter.name} = (void *){word};")
        elif isinstance(parameter, Scalar):
            text = f"BITS(i64, f64, {word})" if parameter.dtype.is_floating_point else word
            self.names[parameter] = self._define(REGISTER_TYPE[parameter.dtype], text)
        else:
            self.names[parameter] = self._define("i64", word, "n")

    def allocate(self, arrays: Sequence[Local]) -> None:
        """Puts the arrays in one block of memory, each at the start of a cache line."""
        kinds = [REGISTER_TYPE[array.dtype] for array in arrays]
        lengths = [f"LINES({kind}, {self._index(array.size or 0)})" for kind, array in zip(kinds, arrays)]
        self.line(f"u8 *heap = *kept ? *kept : __builtin_malloc({' + '.join(['64', *lengths])});")
        self.line("if (!heap) return -1;")
        self.line("u8 *unused = heap + (-(u64)heap & 63);")
        for kind, array, length in zip(kinds, arrays, lengths):
            self.line(f"{kind} *{self.local(array)} = ({kind} *)unused; unused += {length};")

    def instruction(self, node: Instruction) -> None:
        match node:
            case Loop():
                self._loop(node)
            case If(condition):
                with self.scope(f"if ({self.names[condition]}) {{", "}"):
                    self.body(node.body)
            case Bind(name, index):
                self.line(f"i64 {name} = {self._index(index)};")
            case Declare(local, initial):
                self._declare(local, initial)
            case Assign(targets, values):
                for target, value in zip(targets, values):
                    self.line(f"{self._slot(target)} = {self.names[value]};")
            case Perform(statements):
                for statement in statements:
                    self._statement(statement)
            case Fold(result, combiner, array, count):
                kind, neutral = REGISTER_TYPE[result.dtype], literal(identity(combiner, result.dtype))
                self.declarations[f"FOLD({combiner}, {kind})"] = None
                call = f"fold_{combiner}_{kind}({self.local(array)}, {self._index(count)}, {neutral})"
                self.line(f"{kind} {self.local(result)} = {call};")
            case Transpose():
                self._transpose(node)
            case Multiply():
                self._multiply(node)
            case _:
                assert isinstance(node, Let), node

    def _transpose(self, node: Transpose) -> None:
        tile, corner, kind = node.tile, node.corner, MEMORY_TYPE[node.tile.dtype]
        self.declarations[f"TURN({kind}, i{8 * tile.dtype.itemsize})"] = None
        if not node.stores:
            self._declare(tile)
        in_memory = f"&{self._element(corner.value, corner.address, corner)}, {self._index(node.stride)}"
        sides = [f"{self.local(tile)}, {node.pitch}", in_memory], list(map(self._index, (node.height, node.width)))
        self.line(f"turn_{kind}({', '.join(text for side in sides for text in side[:: -1 if node.stores else 1])});")

    def _multiply(self, node: Multiply) -> None:
        strides = (
            (node.left.strides, node.right.strides[1:])
            if node.adds
            else ((node.left.strides[0],), (node.right.strides[0],))
        )
        arguments = []
        for matrix, given in zip((node.result, node.left, node.right), (node.result.strides[:1], *strides)):
            corner = matrix.corner
            first = (
                self._slot(corner) if isinstance(corner, Read) else self._element(corner.value, corner.address, corner)
            )
            arguments += [f"&{first}", *map(self._index, given)]
        self.line(f"{_micro_kernel(node).name}({', '.join([*arguments, *map(self._index, node.sizes)])});")

    def _loop(self, node: Loop) -> None:
        (axis,) = node.axes
        var, start, stop, step = axis.var, *map(self._index, (axis.start, axis.stop, axis.step))
        header = f"for (i64 {var} = {start}; {var} < {stop}; {var} += {step}) {{"
        if node.kind is Kind.VECTOR:
            performed = (each for inner in walk(node.body) if isinstance(inner, Perform) for each in inner.statements)
            may_fail = any(isinstance(statement, Assert) for statement in performed)
            self.line(f"#pragma omp simd{' reduction(| : failed)' * may_fail}")
        elif node.kind is Kind.UNROLLED:
            # The compiler sees a constant count only in a loop that starts from 0.
            count = floordiv(axis.stop - axis.start, axis.step)
            self.line(f"#pragma GCC unroll {count}")
            header = f"for (i64 member = 0; member < {count}; member++) {{ i64 {var} = {start} + member * {step};"
        self._loops.append(var)
        with self.scope(header, "}"):
            self.body(node.body)
        self._loops.pop()

    def _is_interleaved(self, address: Index) -> bool:
        """Whether the innermost loop skips elements of this address, as over the fields of records."""
        step = stride_along(address, self._loops[-1]) if self._loops else 0
        return isinstance(step, int) and abs(step) > 1

    def _declare(self, local: Local, initial: Const | None = None) -> None:
        kind, name = REGISTER_TYPE[local.dtype], self.local(local)
        if local.size is None:
            self.line(f"{kind} {name} = {literal(initial)};" if initial else f"{kind} {name};")
        else:
            self.line(f"{kind} {name}[{local.size}] __attribute__((aligned(64)));")

    def _statement(self, statement: Statement) -> None:
        dtype, text = statement.body.dtype, self.names[statement.body]
        if isinstance(statement, Assert):
            return self.line(f"failed |= ({text} ^ 1) << {statement.number};")
        assert isinstance(statement, Store)
        target = self._element(statement.result, statement.address, statement.body)
        mask, combiner = (statement.mask, statement.combiner) if isinstance(statement, Update) else (TRUE, None)
        if combiner:
            old = self._define(REGISTER_TYPE[dtype], from_memory(target, dtype))
            text = rounded(f"{combiner}({old}, {text})", dtype)
        self.line(f"{'' if mask is TRUE else f'if ({self.names[mask]}) '}{target} = {to_memory(text, dtype)};")

    def expression(self, node: Expr) -> str:
        match node:
            case Const():
                return literal(node)
            case Position(index):
                text = self._index(index)
            case Negative(index):
                text = f"{self._index(index)} < 0"
            case Read():
                text = self._slot(node)
            case Load(value, address, mask, dtype):
                element = self._element(value, address, node)
                if mask is not TRUE and self._is_interleaved(address):
                    element = f"FIELD({MEMORY_TYPE[dtype]}, {element})"
                text = from_memory(element if mask is TRUE else f"({self.names[mask]} ? {element} : 0)", dtype)
            case _:
                assert isinstance(node, Op), node
                if prototype := declaration(node):
                    self.declarations[prototype] = None
                text = operation(node, [self.names[arg] for arg in node.args])
        return self._define(REGISTER_TYPE[node.dtype], text)

    def _define(self, kind: str, text: str, prefix: str = "v") -> str:
        name = self.fresh(prefix)
        self.line(f"{kind} {name} = {text};")
        return name

    def _slot(self, read: Read) -> str:
        return self.local(read.local) + ("" if read.local.size is None else f"[{self._index(read.place)}]")

    def _element(self, value: Value, address: Index, content: Expr) -> str:
        pointer = self.names[value]
        pointer = pointer if content.dtype == value.dtype else f"(({MEMORY_TYPE[content.dtype]} *){pointer})"
        return f"{pointer}[{self._index(address)}]"

    def _index(self, index: Index) -> str:
        def spelled(leaf: Atom) -> str:
            if not isinstance(leaf, Lookup):
                return self.names.get(leaf) or str(leaf)
            source = self.names[leaf.source]
            return f"((u64){source} < (u64)({self._index(leaf.extent)}) ? {source} : 0)"

        return INDEX.format(index, spelled)
